"""Chooses the examples of each step, and packs sequences into tensors."""
