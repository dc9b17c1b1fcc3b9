"""Ranking, BM25 and retrieval metrics. Nothing here knows about models."""
