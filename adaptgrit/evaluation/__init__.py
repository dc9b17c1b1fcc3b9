"""Compares models for `adaptgrit eval`, on retrieval and on replies."""
