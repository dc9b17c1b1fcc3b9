# Instruction tuning of BLOOM-7B, with its vocabulary of 250,000 tokens, on one 24 GB card.
# Give it --train_data with conversations, and --output_dir.
model: bigscience/bloom-7b1
bits: 4
mode: generative
chat_template: alpaca
batch_size: 32
save_steps: 200
save_total_limit: 3
