"""Running the GPU kernels' compiled PTX on the CPU, with NVIDIA's semantics.

Triton's interpreter runs the kernels' source. This runs what its compiler made of that source:
the layouts, the barriers and the inline assembly. It says nothing of speed, nor of NVIDIA's
assembler.
"""
