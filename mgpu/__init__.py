"""A Python DSL for NVIDIA kernels that also run, and are checked, on a CPU."""
