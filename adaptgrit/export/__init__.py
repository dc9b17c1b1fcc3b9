"""Folders that other tools load: merged weights and the PEFT adapter."""
