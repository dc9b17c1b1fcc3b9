# GritLM's batches and prompts on one 24 GB card: Mistral-7B learns to retrieve and to answer.
# Give it --train_data with pairs and conversations, and --output_dir.
model: mistralai/Mistral-7B-v0.1
bits: 4
mode: unified
chat_template: gritlm
batch_size: 2048
generative_batch_size: 256
query_max_len: 256
passage_max_len: 2048
generative_max_len: 2048
# The temperature is GritLM's (Muennighoff et al. 2024).
temperature: 0.02
save_steps: 10
save_total_limit: 3
