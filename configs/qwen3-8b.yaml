# Both skills in Qwen3-8B on one 24 GB card, with PiSSA adapters on a 4-bit base. The batch and the length follow from the data.
# Give it --train_data and --output_dir.
model: Qwen/Qwen3-8B
bits: 4
init: pissa
save_total_limit: 3
