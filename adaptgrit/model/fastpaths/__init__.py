"""Faster ways to run the model, each checked against the stock one before it is used."""
