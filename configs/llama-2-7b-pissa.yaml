# The PiSSA paper's mathematics run on one 24 GB card: Llama-2-7B, rank 128, 100,000 rows of MetaMathQA.
# Give it --output_dir. The model is gated.
model: meta-llama/Llama-2-7b-hf
train_data: ["meta-math/MetaMathQA@train[:100000]"]
dataset_field: [query, response]
chat_template: alpaca
mode: generative
bits: 4
init: pissa
pissa_iters: 5
lora_r: 128
batch_size: 128
generative_max_len: 512
# The rate is the paper's (Meng et al. 2024).
learning_rate: 2e-5
lr_scheduler_type: cosine
save_steps: 100
save_total_limit: 3
