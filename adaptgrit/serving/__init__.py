"""The HTTP server: OpenAI's chat and embedding routes, and answers from a corpus, on one copy of the weights."""
