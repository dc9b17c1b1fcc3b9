"""The parts of `benchmarks.gpu_check`, each of which yields rows of figures, and the record of them."""
