# QLoRA chat tuning of Mistral-7B on one 24 GB card, under WSL2 too.
# Give it --train_data with conversations, and --output_dir.
model: mistralai/Mistral-7B-Instruct-v0.2
bits: 4
mode: generative
batch_size: 16
generative_max_len: 4096
save_steps: 200
save_total_limit: 3
