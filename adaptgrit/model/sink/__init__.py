"""Keeps a loaded model's attention sink under bidirectional attention. `adapters.sink_change` has the arithmetic."""
