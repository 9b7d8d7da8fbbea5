"""The `numba` backend: one fused, vectorised and threaded kernel for each program."""
