"""Autograd functions that save memory. Each is probed against the plain computation that it replaces."""
