"""Blackwell's loop along K: one warp loads operands into a ring, and one thread has them multiplied."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import mgpu
from mgpu import tcgen05
from mgpu.ops.gemm.config import SWIZZLE, Config, Problem
from mgpu.ops.gemm.scales import BLOCK_ROWS, BLOCK_SCALES, BLOCK_SHAPE


@dataclasses.dataclass(frozen=True)
class BlackwellMainloop:
    """Both sides of the pipeline for one tile. Each block of a pair holds its own rows of `a`, and half of `b`."""

    problem: Problem
    config: Config

    @property
    def paired(self) -> bool:
        """Whether two blocks share each product."""
        return self.config.cluster[0] == 2

    @property
    def _tile_k(self) -> int:
        return int(8 * SWIZZLE // jax.dtypes.itemsize_bits(self.problem.dtype))

    @property
    def _scales_per_step(self) -> int:
        return self._tile_k // self.problem.scale_block

    def slot(self) -> list[jax.ShapeDtypeStruct]:
        """Returns what one block holds for one step: tiles of `a` and `b`, and then of their scales."""
        problem, depth, columns = self.problem, self._tile_k, self.config.tile_n // self.config.cluster[0]
        b_shape = (columns, depth) if problem.transpose_b else (1, columns // depth, depth, depth)
        slot = [jax.ShapeDtypeStruct(shape, problem.dtype) for shape in ((self.config.tile_m, depth), b_shape)]
        if problem.scale_block:
            shape = (1, self._scales_per_step // BLOCK_SCALES, *BLOCK_SHAPE)
            slot += 2 * [jax.ShapeDtypeStruct(shape, problem.scale_dtype)]
        return slot

    def ring(self) -> mgpu.Ring:
        """Returns the scratch that the two sides share."""
        return mgpu.Ring(self.slot(), self.config.stages, collective_dims=("x",), tensor_cores_release=True)

    def scales(self) -> list[mgpu.TMEM]:
        """Returns tensor memory for the scales. Each stage has its own, as a copy could overtake an earlier product."""
        if not self.problem.scale_block:
            return []
        shape = (BLOCK_ROWS, self.config.stages * self._scales_per_step)
        return 2 * [mgpu.TMEM(shape, self.problem.scale_dtype, layout=tcgen05.scales_layout(), collective=self.paired)]

    def load(self, ctx: mgpu.LaunchContext, ring: mgpu.RingRef, inputs: Sequence[Any], row: Any, column: Any) -> None:
        """Streams a tile's operands. Both blocks count their bytes on the barrier of the first, which multiplies."""
        config, blocks, by_rows = self.config, self.config.cluster[0], self.problem.transpose_b
        first_row = row - mgpu.cluster_idx() * config.tile_m
        rows, columns = mgpu.ds(first_row, blocks * config.tile_m), mgpu.ds(column, config.tile_n)
        halves = mgpu.CopyPartition.PARTITIONED

        with mgpu.loop(mgpu.c(mgpu.ceil_div(self.problem.k, self._tile_k), np.int32), unroll=False) as step:
            slot, depth = ring.produce(), mgpu.ds(step * self._tile_k, self._tile_k)

            def copy(position: int, part: Any, partition: Any, **options: Any) -> None:
                pair = {"collective": "x", "leader_tracked": partition} if self.paired else {}
                source, target = inputs[position], slot.buffers[position]
                ctx.async_copy(src_ref=source, dst_ref=target, gmem_slice=part, barrier=slot.full, **pair, **options)

            copy(0, (rows, depth), halves(0), swizzle=SWIZZLE)
            if by_rows:
                copy(1, (columns, depth), halves(0), swizzle=SWIZZLE)
            else:
                squares = mgpu.TileTransform((self._tile_k, self._tile_k))
                copy(1, (depth, columns), halves(1), swizzle=SWIZZLE, gmem_transform=squares)
            if self.problem.scale_block:
                count = self._scales_per_step // BLOCK_SCALES
                along_k = mgpu.ds(step * count, count)
                copy(2, (mgpu.ds(first_row // BLOCK_ROWS, blocks), along_k), halves(0))
                copy(3, (mgpu.ds(column // BLOCK_ROWS, 1), along_k), mgpu.CopyPartition.REPLICATED)

    def multiply(self, ring: mgpu.RingRef, scales: Sequence[tcgen05.TMEMRef], accumulator: tcgen05.TMEMRef) -> None:
        """Starts all the products of a tile. It waits only for operands: the tensor cores free each slot themselves."""
        with mgpu.loop(mgpu.c(mgpu.ceil_div(self.problem.k, self._tile_k), np.int32), unroll=False) as step:
            slot = ring.consume()
            staged: dict[str, Any] = {}
            a, b, *shared_scales = slot.buffers
            for name, source, stages in zip(("a_scale", "b_scale"), shared_scales, scales, strict=False):
                count = self._scales_per_step
                staged[name] = stages.slice(slice(None), mgpu.ds(slot.index * count, count))
                tcgen05.async_copy_scales_smem_to_tmem(source, staged[name], self.paired)
            b = mgpu.memref_transpose(b, (1, 0)) if self.problem.transpose_b else b
            tcgen05.mma(accumulator, a, b, accumulate=step > 0, collective=self.paired, **staged)
            ring.release()
