"""Attention kernels and memory-saving autograd functions. Probes check them against the plain computation."""
