"""Built on the trainer: reading documents, indexing and searching them, `ask` and `synthesize`."""
