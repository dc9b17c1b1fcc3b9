"""All that differs between a CPU and a GPU: memory, the allocator, precision, and how micro-batches are run."""
