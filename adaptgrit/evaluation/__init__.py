"""Scores for retrieval and for replies, in training and in `adaptgrit eval`."""
