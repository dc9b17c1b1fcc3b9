"""The names by which a run and a PEFT adapter are recognised."""

MANIFEST_FILE = "adaptgrit.json"
PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
# Of each tensor's key in PEFT_WEIGHTS.
PEFT_PREFIX = "base_model.model."
