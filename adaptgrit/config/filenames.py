"""The file names that identify a run folder and a PEFT adapter folder."""

MANIFEST_FILE = "adaptgrit.json"
PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
# The prefix of every tensor's key in PEFT_WEIGHTS.
# The key, in the metadata of an exported adapter's weights, of the token that its attention sink needs.
PEFT_SINK_KEY = "attention_sink_token"
PEFT_PREFIX = "base_model.model."
# What a merged folder records of its run.
RECORD_FILE = "adaptgrit_merge.json"
