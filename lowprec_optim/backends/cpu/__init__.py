"""One fused, vectorised and threaded kernel for each program. Users call it `backend="numba"`."""
