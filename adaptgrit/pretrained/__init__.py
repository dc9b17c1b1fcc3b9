"""A pretrained model as it is stored: its Hub files, config, tokenizer, weights and quantisation."""
