"""Runs many replies one decoding step at a time, each with its own KV cache entries and its own sampling."""
