# Both skills in a model whose vectors Ollama reproduces: it embeds causally, from the last token.
# Give it --model, --train_data and --output_dir, and merge with --gguf F16: one token's vector shows quantisation more than a mean does.
attn: cccc
pooling_method: lasttoken
