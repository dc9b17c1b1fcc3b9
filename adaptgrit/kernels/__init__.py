"""Attention kernels and memory-saving autograd functions. Self-tests check them against the plain computation."""
