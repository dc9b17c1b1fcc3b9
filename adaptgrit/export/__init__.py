"""Merges a run into dense weights, verifies them, and writes the files that other tools need."""
