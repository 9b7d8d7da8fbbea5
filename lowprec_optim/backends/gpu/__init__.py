"""The `triton` backend: one fused kernel for each program, on CUDA and ROCm."""
