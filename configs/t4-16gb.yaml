# Both skills in a 7B model on a 16 GB T4, as Colab lends them. On that card the arithmetic is fp16, with loss scaling.
# Give it --train_data and --output_dir.
model: Qwen/Qwen2.5-7B-Instruct
bits: 4
optim: paged_adamw_8bit
generative_max_len: 1024
# The temperature is GritLM's (Muennighoff et al. 2024).
temperature: 0.02
save_steps: 20
save_total_limit: 2
