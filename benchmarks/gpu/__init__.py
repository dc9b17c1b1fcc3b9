"""The parts of `benchmarks.gpu_check`. Each yields rows of figures; a row that judges has the key "passed"."""
