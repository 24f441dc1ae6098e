"""`mgpu bench`: the library's kernels, timed against their peers."""

from mgpu.tools.bench.measure import BenchmarkError, Comparison, compare, random_inputs, rate, relative_error

__all__ = ["BenchmarkError", "Comparison", "compare", "random_inputs", "rate", "relative_error"]
