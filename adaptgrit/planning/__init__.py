"""Choices that change memory and speed, and the result by rounding only."""
