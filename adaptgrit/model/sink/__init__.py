"""Keeps a loaded model's attention sink under bidirectional attention. `adapters.sink` has the arithmetic."""
