"""Timing inside kernels."""

from mgpu.lang.profiler import ProfilerSpec

__all__ = ["ProfilerSpec"]
