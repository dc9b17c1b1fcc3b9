"""Declares, reads and validates settings, without importing torch."""
