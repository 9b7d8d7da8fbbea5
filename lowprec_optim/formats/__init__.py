"""How moments and weights are kept in few bits. Only this package tells one format from another.

What a format does in a step is element-wise torch code that is also traced into the fused kernels,
so it keeps to the operations of `backends.tracing.Symbol`.
"""
