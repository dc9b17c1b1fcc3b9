"""The file names that identify a run folder and a PEFT adapter folder."""

MANIFEST_FILE = "adaptgrit.json"
ADAPTER_FOLDER = "adapter"
PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
# The prefix of every tensor's key in PEFT_WEIGHTS.
PEFT_PREFIX = "base_model.model."
# Keys in the metadata of an exported adapter's weights: the token that its attention sink needs, and its new tokens.
PEFT_SINK_KEY = "attention_sink_token"
PEFT_TOKENS_KEY = "added_tokens"
# What a merged folder records of its run.
RECORD_FILE = "adaptgrit_merge.json"
# Some merges hold the hashes of the texts that they were trained on. None is written, since they give the texts away.
MERGED_ROWS_FILE = ".adaptgrit_rows"
