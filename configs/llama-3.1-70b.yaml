# Both skills in a 70B model. Eight GPUs of 24 GB, or two of 40 GB, share the base; larger ones each hold it.
# Give it --train_data and --output_dir. The model is gated.
model: meta-llama/Llama-3.1-70B-Instruct
bits: 4
batch_size: 256
generative_batch_size: 64
# The temperature is GritLM's (Muennighoff et al. 2024).
temperature: 0.02
save_steps: 50
save_total_limit: 3
