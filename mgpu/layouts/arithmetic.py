"""Integer division that rounds up."""

from typing import Any


def ceil_div(x: Any, y: Any) -> Any:
    """Divides positive integers, static or not, rounding up."""
    return (x + (y - 1)) // y


def round_up(size: int, multiple: int) -> int:
    """Returns the least multiple that is no smaller than `size`."""
    return ceil_div(size, multiple) * multiple
