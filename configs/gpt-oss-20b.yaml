# Both skills in gpt-oss-20b, in 16 GiB. Its MXFP4 experts are quantised again, and the merge is in bf16.
# Give it --train_data and --output_dir.
model: openai/gpt-oss-20b
bits: 4
# The temperature is GritLM's (Muennighoff et al. 2024).
temperature: 0.02
save_total_limit: 3
