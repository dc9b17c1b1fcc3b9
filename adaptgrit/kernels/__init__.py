"""Memory-saving autograd functions. A probe checks each against the plain computation that it replaces."""
