"""Writes grounded rows from documents, with a local model or an OpenAI-compatible server."""
