"""fp8 scales that change every 128 values along K, which is once in each step."""

import dataclasses
from typing import Any

import mgpu
from mgpu.ops.gemm.problem import SCALE_BLOCK, Problem
from mgpu.ops.gemm.scheduler import Tile


@dataclasses.dataclass(frozen=True)
class BlockScales:
    """Each operand's scales, if it has any, as `(..., K / 128, count)`: one for each row, for each 128, or for all."""

    problem: Problem
    a: mgpu.Prologue | None = None
    b: mgpu.Prologue | None = None

    def load(self, tile: Tile, step: Any, side: int, first: Any, count: int, layout: Any) -> Any:
        """Returns the scales of some of a tile's rows of `a` or `b`: a vector, a scalar, or None."""
        scales, (*batch, row, k) = (self.a, self.b)[side], (tile.a, tile.b)[side]
        if scales is None:
            return None
        block, row = k // SCALE_BLOCK + step, row + first
        if scales.shape[-1] == 1:
            return scales.element((*batch, block, 0))
        if scales.shape[-1] == (self.problem.m, self.problem.n)[side]:
            return scales.load((*batch, block, row), (count,), layout.reduce((1 - side,)))
        return scales.element((*batch, block, row // SCALE_BLOCK))


def add_scaled(total: mgpu.FragmentedArray, part: mgpu.FragmentedArray, a_scale: Any, b_scale: Any) -> Any:
    """Returns `total + part * a_scale * b_scale`, for scales that `BlockScales.load` returned."""
    factors = [
        scale.broadcast_in_dim(part.shape, (side,), part.layout) if isinstance(scale, mgpu.FragmentedArray) else scale
        for side, scale in enumerate((a_scale, b_scale))
        if scale is not None
    ]
    return part.fma(factors[0] * factors[1] if len(factors) == 2 else factors[0], total) if factors else total + part
