"""Runs a model for inference: `adaptgrit.load`, and the `embed`, `generate`, `ask` and `mine` commands."""
