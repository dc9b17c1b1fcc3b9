# Both skills in Qwen3.5-9B on a 16 GB card. It is a hybrid, so it embeds causally, from its last token.
# Give it --train_data and --output_dir.
model: Qwen/Qwen3.5-9B
bits: 4
# The temperature is GritLM's (Muennighoff et al. 2024).
temperature: 0.02
save_total_limit: 3
