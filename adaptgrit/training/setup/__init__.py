"""Prepares a run for its first step (checks, memory plan, model, resuming), and backs `plan` and `data`."""
