# Both skills in a model whose vectors Ollama reproduces: it embeds causally, from the last token.
# Give it --model, --train_data and --output_dir, and merge with --gguf Q8_0.
attn: cccc
pooling_method: lasttoken
