"""Running a product on shards: of its batch, its rows, its columns, or its depth, whose parts are then summed."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import mgpu


def on_shards(function: Callable[..., Any], rule: str) -> Callable[..., Any]:
    """Returns a `partitioned` function, except inside `fuse`, which must see the product itself."""
    return function if mgpu.is_fusing() else _partitioned(function, rule)


def depth_name(out_dtype: Any) -> str:
    """Returns the name of K in a rule. Partial sums of 8 bits would lose too much, so then it stays whole."""
    return "k" if np.dtype(out_dtype).itemsize > 1 else "_"


_partitioned = functools.cache(mgpu.partitioned)
