"""The formats of a run folder and its checkpoints."""
