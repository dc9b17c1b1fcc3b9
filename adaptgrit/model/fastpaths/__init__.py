"""Fused kernels, sequence packing and the chunked loss: start-up probes enable those that match the stock model."""
