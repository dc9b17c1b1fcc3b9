"""Multi-process training: ranks, collectives and sharding. Only this package calls torch.distributed."""
