"""Reads, writes and checks a run folder: its manifest, metrics and checkpoints."""
