"""Hypothesis strategies for testing kernels and layouts. They need the `hypothesis` package."""

from mgpu.testing.strategies import arrays, dtypes, group_layouts, layouts, shapes, thread_groups, tiled_layouts

__all__ = ["arrays", "dtypes", "group_layouts", "layouts", "shapes", "thread_groups", "tiled_layouts"]
