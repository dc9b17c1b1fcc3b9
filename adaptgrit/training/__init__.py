"""Trains the adapters: launch and set-up, the training loop and step, the optimizer, validation and saving."""
