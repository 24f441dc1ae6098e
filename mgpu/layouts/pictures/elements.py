"""An array's elements as the rows and columns of a panel."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from mgpu.layouts.arithmetic import ceil_div
from mgpu.layouts.pictures.picture import Cell, Panel
from mgpu.layouts.radix import Shape

_MOST_ROWS, _MOST_COLUMNS = 128, 128
_VECTOR_ROW = 32


def _grid(shape: Shape) -> tuple[int, int]:
    """A vector wraps into rows, and a higher rank's leading dimensions are stacked."""
    size = math.prod(shape)
    columns = shape[-1] if len(shape) > 1 else min(size, _VECTOR_ROW)
    return ceil_div(size, columns), columns


def cropping(shape: Shape) -> list[str]:
    """Returns a note if the shape is too large to draw whole."""
    rows, columns = _grid(shape)
    if rows <= _MOST_ROWS and columns <= _MOST_COLUMNS:
        return []
    return [f"Only the first {min(rows, _MOST_ROWS)} rows and {min(columns, _MOST_COLUMNS)} columns are drawn."]


def element_panel(
    title: str, shape: Shape, key: Callable[[int], Hashable], look: Callable[[Sequence[int]], tuple[str, str]]
) -> Panel:
    """Gives each run of a row's flat indices that have one `key` a cell, with the text and colour from `look`."""
    (row_count, columns), size = _grid(shape), math.prod(shape)
    rows, labels = [], []
    for row in range(min(row_count, _MOST_ROWS)):
        indices = range(row * columns, min(size, row * columns + min(columns, _MOST_COLUMNS)))
        runs = (list(run) for _, run in itertools.groupby(indices, key))
        rows.append([Cell(*look(run), len(run)) for run in runs])
        labels.append(",".join(map(str, np.unravel_index(row, shape[:-1]))) if len(shape) > 1 else str(row * columns))
    return Panel(title, rows, labels)
