"""Kernels as JAX functions: the primitive, its two custom calls, `compile` and timing."""
