"""Names for layouts, as people read them."""

import contextlib
from collections.abc import Iterable

from mgpu.layouts import named
from mgpu.layouts.digits import Layout
from mgpu.layouts.tiled import TiledLayout

NAMED = {name: layout for name, layout in vars(named).items() if isinstance(layout, TiledLayout)}


def shape_text(sizes: Iterable[int], between: str = "x") -> str:
    """Writes a shape."""
    return between.join(map(str, sizes)) or "a scalar"


def describe(layout: Layout) -> str:
    """Returns a layout's name, or else each axis's digits as size×stride."""
    if layout.is_uniform:
        return "splat"
    if not layout.has_digits:
        return "an irregular layout"
    for name, spelling in NAMED.items():
        with contextlib.suppress(ValueError):  # It may give a thread too many elements of this shape.
            if spelling.suits(layout.shape) and spelling.bind(layout.shape) == layout:
                return name
    axes = dict.fromkeys(digit.axis for digit in layout.digits)
    parts = (
        f"{axis.value}s "
        + " ".join(f"{d.size}×{d.stride}" if d.stride else f"{d.size} copies" for d in layout.along(axis))
        for axis in axes
    )
    return f"({'; '.join(parts)})"
