"""Multi-process training. Only this package calls torch.distributed."""
