"""Several processes. Only this folder calls torch.distributed."""
