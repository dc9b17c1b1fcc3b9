"""Reads data files, tokenises their rows, and builds the packed batches of each training step."""
