"""From a stored base model to a GritModel with adapters."""
