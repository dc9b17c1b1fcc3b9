"""A run's adapters as PEFT stores them."""
