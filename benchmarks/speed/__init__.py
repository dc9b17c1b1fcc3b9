"""adaptgrit beside TRL and sentence-transformers, on the same rows."""
