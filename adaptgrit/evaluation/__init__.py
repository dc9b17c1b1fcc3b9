"""Held-out scores for retrieval and for replies."""
