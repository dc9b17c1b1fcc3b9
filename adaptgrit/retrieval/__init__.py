"""Exact search, BM25 and retrieval metrics. This package does not depend on any model code."""
