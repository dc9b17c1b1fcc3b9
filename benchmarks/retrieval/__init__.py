"""Reranking, spans and abstention under the default settings."""
