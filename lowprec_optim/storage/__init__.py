"""How moments and weights are kept in 16 bits.

`bits`, `dither`, `scales`, `codec` and `weights` are element-wise torch code that is also traced
into the fused kernels, so they keep to the operations of `backends.tracing.Symbol`.
"""
