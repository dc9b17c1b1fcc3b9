# A first run that teaches both skills in a few minutes on two CPU cores.
# Its data, in quickstart/, is model-written: the help pages of an imaginary product.
model: HuggingFaceTB/SmolLM2-135M-Instruct
bits: 4
init: pissa
train_data: [quickstart/pairs.jsonl, quickstart/chats.jsonl]
eval_data: [quickstart/heldout_pairs.jsonl, quickstart/heldout_chats.jsonl]
warmup_ratio: 0.1
output_dir: runs/quickstart
