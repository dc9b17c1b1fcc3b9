"""Builds a `GritModel` from a pretrained base, and runs it: attention, pooling, generation and fast paths."""
