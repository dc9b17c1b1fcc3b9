"""Errors, safe file writes, progress and other helpers that know nothing about models."""
