"""Forecasts a run's memory, and chooses the micro-batch plans that make it fit."""
