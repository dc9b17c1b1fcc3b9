"""Launches, memory traffic, FLOPs and host syncs of a training step, counted without a GPU."""
