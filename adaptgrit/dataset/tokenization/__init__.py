"""Turns examples into token ids and masks, and caches them on disk."""
