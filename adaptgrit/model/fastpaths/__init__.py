"""Fused kernels, sequence packing and the chunked loss: self-tests enable those that match the stock model."""
