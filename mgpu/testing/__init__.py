"""Hypothesis strategies for testing kernels and layouts. They need the `hypothesis` package."""

from mgpu.testing.strategies import arrays, dtypes, layouts, shapes, tiled_layouts

__all__ = ["arrays", "dtypes", "layouts", "shapes", "tiled_layouts"]
