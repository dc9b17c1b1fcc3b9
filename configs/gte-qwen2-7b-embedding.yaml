# Tunes an embedding model on one 24 GB card. It keeps the base's pooling, attention and prompts.
# Give it --train_data with pairs, and --output_dir.
model: Alibaba-NLP/gte-Qwen2-7B-instruct
bits: 4
mode: embedding
batch_size: 128
train_group_size: 4
# The temperature is E5-Mistral's (Wang et al. 2024).
temperature: 0.02
save_steps: 100
save_total_limit: 3
