"""Compares models for `adaptgrit eval`, on retrieval and on replies, and collects samples for a run's report."""
