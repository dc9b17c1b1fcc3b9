"""The pretrained base model as it is stored: its files, config, tokenizer, structure and quantisation."""
