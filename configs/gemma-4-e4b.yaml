# Both skills in Gemma 4 E4B on a 16 GB card that has bf16. Its vision and audio encoders are merged back untouched.
# A T4 has only fp16, in which Unsloth reports that Gemma 4 overflows. On that card, prefer the preset t4-16gb.
# Give it --train_data and --output_dir.
model: google/gemma-4-E4B-it
bits: 4
# The temperature is GritLM's (Muennighoff et al. 2024).
temperature: 0.02
save_total_limit: 3
