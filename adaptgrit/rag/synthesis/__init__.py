"""Turns documents into grounded rows to train on, for `adaptgrit synthesize`."""
