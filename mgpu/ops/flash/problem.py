"""What is attended to: the shapes, the scale and the window."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

import mgpu
from mgpu import FragmentedArray
from mgpu.ops.flash.band import Band

LOG2_E = math.log2(math.e)


@dataclasses.dataclass(frozen=True)
class Problem:
    """Queries of shape (batch, queries, heads, head_size) over keys of shape (batch, keys, kv_heads, head_size)."""

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    dtype: np.dtype[Any]
    scale: float
    # How many keys a query sees before and after its own position, or None for all.
    before: int | None = None
    after: int | None = None

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.heads // self.kv_heads

    @property
    def results(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """The output, and the log-sum-exp of each query's logits."""
        rows = (self.batch, self.queries, self.heads)
        return jax.ShapeDtypeStruct((*rows, self.head_size), self.dtype), jax.ShapeDtypeStruct(rows, np.float32)

    def band(self, lengths: tuple[Any, Any], example: Any) -> Band:
        """Returns an example's band. `lengths` has a reference or None for the queries', and one for the keys'."""
        rows, columns = (
            most if ref is None else mgpu.minimum(mgpu.maximum(mgpu.memref_load(ref, example), 0), most)
            for ref, most in zip(lengths, (self.queries, self.keys), strict=True)
        )
        return Band(self.before, self.after, rows, columns)

    @property
    def exponent_scale(self) -> float:
        """The positive factor that takes the result of `oriented` to logits in base 2."""
        return (self.scale if self.scale > 0 else 1) * LOG2_E

    def oriented(self, products: FragmentedArray) -> FragmentedArray:
        """Returns q @ k.T in a form whose largest element is the largest logit, as it is for any usual scale."""
        return products if self.scale > 0 else products * self.scale
