# Both skills in a 30B mixture of experts on one 24 GB card. The experts are in 4 bits, with adapters of rank 2.
# Give it --train_data and --output_dir.
model: Qwen/Qwen3-30B-A3B
bits: 4
# The temperature is GritLM's (Muennighoff et al. 2024).
temperature: 0.02
save_total_limit: 3
