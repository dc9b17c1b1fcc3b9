"""A loaded model: `adaptgrit.load`, embedding, generating, and mining hard negatives."""
