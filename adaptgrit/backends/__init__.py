"""Device-specific code: the CPU and CUDA backends, their memory, dtypes and executors, and meta-device tracing."""
