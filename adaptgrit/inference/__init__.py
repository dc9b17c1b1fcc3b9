"""Using a model: embedding, generating, searching and mining."""
