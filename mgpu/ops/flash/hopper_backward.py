"""Attention's backward pass on Hopper.

A block holds some keys and values, keeps their gradients in registers, and streams the queries that see them. Scores
are computed transposed, so that the weights and their gradients feed the next products from registers. The block's
share of the queries' gradient is added to sums in global memory.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import mgpu
from mgpu import FragmentedArray, WGMMAAccumulator
from mgpu.ops.flash.backward_arrays import QueryBlocks
from mgpu.ops.flash.problem import Problem
from mgpu.ops.flash.tiles import (
    SWIZZLE,
    SWIZZLE_ELEMENTS,
    WGMMA_ROWS,
    TileOrder,
    load_tile,
    part_of,
    shared_tile,
    start_product,
    store_rows,
    transposed,
)

_CONSUMERS = 2
_WARP = mgpu.ThreadSubset.WARP


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    """The shape of the kernel."""

    block_queries: int
    schedule: int = 0
    stages: int = 2
    exchange_stages: int = 2
    staged_sums: bool = True
    keys_in_registers: bool = False
    split_block: bool = True
    registers: tuple[int, int] = (24, 240)


def choose_backward_config(problem: Problem) -> BackwardConfig:
    """Returns the configuration that was measured to be fastest for such a problem."""
    return {64: BackwardConfig(128), 128: BackwardConfig(64), 256: BackwardConfig(64, staged_sums=False)}[
        problem.head_size
    ]


def hopper_backward(problem: Problem, config: BackwardConfig, operands: Any) -> Callable[..., Any]:
    """Returns the kernel that takes q, k, v, d_out, statistics, lengths and sums, and gives d_k, d_v and sums."""
    block_queries, size = config.block_queries, problem.head_size
    blocks = QueryBlocks(problem, block_queries)
    shares_keys = size > 128
    block_keys = WGMMA_ROWS if shares_keys else _CONSUMERS * WGMMA_ROWS
    channels = size // _CONSUMERS if shares_keys else size
    order = TileOrder.of_keys(problem, block_keys)

    def attention_backward(ctx: mgpu.LaunchContext, q: Any, k: Any, v: Any, d_out: Any, *rest: Any) -> None:
        statistics, lengths, sums, d_k, d_v, (keys, values, loaded, query_ring, exchange, staging) = rest
        warpgroup = mgpu.warpgroup_idx()
        example, tile, kv_head = order.locate(mgpu.block_idx())
        band = problem.band(lengths, example).transposed()
        first, count = band.blocks(tile * block_keys, block_keys, block_queries)
        first, steps = mgpu.minimum(first, blocks.grid[2] - 1), count * problem.group

        def place(step: Any) -> tuple[Any, Any, Any]:
            block, head = divmod(step, problem.group)
            return example, kv_head * problem.group + head, first + block

        def produce() -> None:
            mgpu.set_max_registers(config.registers[0], action="decrease")
            with mgpu.when(mgpu.warp_idx() % 4 == 0):
                for array, buffer in ((k, keys), (v, values)):
                    load_tile(ctx, array, (example, tile * block_keys, kv_head), buffer, loaded)
                with mgpu.loop(steps, unroll=False) as step:
                    slot, (_, head, block) = query_ring.produce(), place(step)
                    for array, buffer in zip((q, d_out), slot.buffers, strict=False):
                        load_tile(ctx, array, (example, block * block_queries, head), buffer, slot.full)
                    ctx.async_copy(
                        src_ref=statistics,
                        dst_ref=slot.buffers[2],
                        gmem_slice=place(step),
                        barrier=slot.full,
                        oob_mode=mgpu.OOBFillMode.PROMISE_IN_BOUNDS,
                    )

        def consume() -> None:
            mgpu.set_max_registers(config.registers[1], action="increase")
            key_part, channel_part = (0, warpgroup) if shares_keys else (warpgroup, 0)
            own_keys = mgpu.ds(key_part * WGMMA_ROWS, WGMMA_ROWS)
            own_runs = mgpu.ds(channel_part * (channels // SWIZZLE_ELEMENTS), channels // SWIZZLE_ELEMENTS)
            row = tile * block_keys + key_part * WGMMA_ROWS
            loaded.wait()
            my_keys, my_values = part_of(keys, own_keys), part_of(values, own_keys)
            if config.keys_in_registers:
                my_keys = FragmentedArray.load_tiled(my_keys, SWIZZLE)
            if config.keys_in_registers == 2:
                my_values = FragmentedArray.load_tiled(my_values, SWIZZLE)
            pieces = [warpgroup * (blocks.pieces // _CONSUMERS) + i for i in range(blocks.pieces // _CONSUMERS)]

            def for_each_key(statistic: Any) -> FragmentedArray:
                row = FragmentedArray.load_untiled(statistic, layout=mgpu.WGMMA_COL_LAYOUT)
                return row.broadcast_in_dim((WGMMA_ROWS, block_queries), (1,), mgpu.WGMMA_LAYOUT)

            def share(d_scores: FragmentedArray) -> None:
                slot = exchange.produce()
                with mgpu.when(channel_part == 0):
                    d_scores.transpose().store_tiled(part_of(slot.buffers, runs=mgpu.ds(key_part, 1)), SWIZZLE)
                mgpu.commit_shared(_WARP)
                slot.full.arrive(predicate=mgpu.single_thread_predicate(_WARP))

            def start_piece(d_scores: Any, piece: Any) -> WGMMAAccumulator:
                run, query = blocks.corner(piece)
                d_scores = part_of(d_scores, mgpu.ds(query, blocks.piece_queries))
                return start_product(transposed(part_of(keys, runs=mgpu.ds(run, 1))), transposed(d_scores))

            def add_piece(d_queries: WGMMAAccumulator, step: Any, piece: Any) -> None:
                layout = blocks.register_order
                stored = FragmentedArray.from_slots(d_queries.value.slots(), layout.shape, layout, None)
                if not config.staged_sums:
                    stored.store_untiled(mgpu.memref_slice(sums, (*place(step), piece)), atomic="add")
                    return
                warp = mgpu.warp_idx() % 4
                ctx.await_async_copy(0, await_read_only=True, scope=_WARP)
                stored.store_untiled(mgpu.memref_slice(staging, warpgroup))
                mgpu.commit_shared(_WARP)
                ctx.async_copy(
                    src_ref=mgpu.memref_slice(staging, (warpgroup, warp)),
                    dst_ref=sums,
                    gmem_slice=(*place(step), piece, warp),
                    reduction_op="add",
                    predicate=mgpu.single_thread_predicate(_WARP),
                    oob_mode=mgpu.OOBFillMode.PROMISE_IN_BOUNDS,
                )

            def finish_pieces(d_queries: Any, shared: Any, number: Any) -> None:
                for piece, following in itertools.pairwise(pieces):
                    add_piece(d_queries, number, piece)
                    d_queries = start_piece(shared, following)
                    mgpu.wgmma_wait(0)
                exchange.release(after_wgmma=True)
                add_piece(d_queries, number, pieces[-1])

            def step(number: Any, carry: Any, is_first: bool = False) -> Any:
                d_keys, d_values = carry
                queries, d_outs, stats = query_ring.consume().buffers
                scores = start_product(my_keys, transposed(queries))
                d_weights = start_product(my_values, transposed(d_outs))
                queries, d_outs = part_of(queries, runs=own_runs), part_of(d_outs, runs=own_runs)
                mgpu.wgmma_wait(1)
                visible = band.masked(problem.oriented(scores.value), row, place(number)[2] * block_queries)
                peaks = for_each_key(mgpu.memref_slice(stats, 0))
                weights = visible.fma(problem.exponent_scale, -peaks).exp2(approx=True)
                weights = mgpu.optimization_barrier(weights)
                if config.schedule in (1, 3):
                    d_values = start_product(weights.astype(problem.dtype), d_outs, d_values)
                    mgpu.wgmma_wait(1)
                else:
                    if config.split_block:
                        loaded.wait_parity(0)
                    mgpu.wgmma_wait(0)
                means = for_each_key(mgpu.memref_slice(stats, 1))
                d_scores = (weights * (d_weights.value - means)).astype(problem.dtype)
                if config.schedule == 0:
                    d_values = start_product(weights.astype(problem.dtype), d_outs, d_values)
                    share(d_scores)
                    shared = exchange.consume().buffers
                    d_queries = start_piece(shared, pieces[0])
                    d_keys = start_product(d_scores, queries, d_keys)
                    mgpu.wgmma_wait(1)
                    add_piece(d_queries, number, pieces[0])
                    for piece in pieces[1:]:
                        d_queries = start_piece(shared, piece)
                        mgpu.wgmma_wait(0)
                        add_piece(d_queries, number, piece)
                    exchange.release(after_wgmma=True)
                    mgpu.wgmma_wait(0)
                    query_ring.release()
                elif config.schedule == 1:
                    d_keys = start_product(d_scores, queries, d_keys)
                    share(d_scores)
                    shared = exchange.consume().buffers
                    for piece in pieces:
                        d_queries = start_piece(shared, piece)
                        mgpu.wgmma_wait(0)
                        if piece is pieces[0]:
                            query_ring.release()
                        add_piece(d_queries, number, piece)
                    exchange.release(after_wgmma=True)
                else:
                    narrow = mgpu.optimization_barrier(weights.astype(problem.dtype))
                    d_scores = mgpu.optimization_barrier(d_scores)
                    if not is_first:
                        shared = exchange.consume().buffers
                        d_queries = start_piece(shared, pieces[0])
                    if config.schedule == 2:
                        d_values = start_product(narrow, d_outs, d_values)
                    d_keys = start_product(d_scores, queries, d_keys)
                    share(d_scores)
                    if not is_first:
                        mgpu.wgmma_wait(2 if config.schedule == 2 else 1)
                        finish_pieces(d_queries, shared, number - 1)
                    mgpu.wgmma_wait(0)
                    query_ring.release()
                return d_keys, d_values

            carry = [WGMMAAccumulator.zero(WGMMA_ROWS, channels) for _ in range(2)]
            if config.schedule >= 2:
                carry = step(mgpu.c(0, np.int32), carry, True)
            d_keys, d_values = mgpu.fori(steps, carry, start=int(config.schedule >= 2), unroll=False)(step).results
            if config.schedule >= 2:
                shared = exchange.consume().buffers
                d_queries = start_piece(shared, pieces[0])
                mgpu.wgmma_wait(0)
                finish_pieces(d_queries, shared, steps - 1)
            corner = example, row, kv_head, mgpu.ds(channel_part * channels, channels)
            store_rows(d_keys.value * problem.scale, d_k, corner)
            store_rows(d_values.value, d_v, corner)

        mgpu.if_else(warpgroup == _CONSUMERS, produce, consume)

    query_tile = shared_tile(block_queries, size, problem.dtype)
    slot = query_tile, query_tile, jax.ShapeDtypeStruct((2, block_queries), np.float32)
    d_scores = shared_tile(block_queries, block_keys, problem.dtype)
    scratch = (
        *2 * [shared_tile(block_keys, size, problem.dtype)],
        mgpu.Barrier(2),
        mgpu.Ring(slot, config.stages, consumers=_CONSUMERS),
        mgpu.Ring(d_scores, config.exchange_stages, consumers=_CONSUMERS, arrivals=4 * _CONSUMERS),
        jax.ShapeDtypeStruct((_CONSUMERS, *blocks.register_order.shape), np.float32) if config.staged_sums else (),
    )
    grid, block = (order.count, 1, 1), ((_CONSUMERS + 1) * mgpu.WARPGROUP_SIZE, 1, 1)
    results = tuple(operands[1:3])
    return mgpu.as_gpu_kernel(attention_backward, grid, block, operands, results, scratch, inout_shape=blocks.sums)


def attention_gradients(problem: Problem, config: BackwardConfig, saved: Any, d_out: Any, d_lse: Any) -> Any:
    """Returns the gradients of q, k and v. `saved` is q, k, v, the lengths and the forward pass's results."""
    q, k, v, lengths, out, lse = saved
    blocks = QueryBlocks(problem, config.block_queries)
    statistics, sums = blocks.prepare(out, lse, d_out, d_lse)
    operands = q, k, v, d_out, statistics, lengths
    d_k, d_v, sums = hopper_backward(problem, config, operands)(*operands, sums)
    return blocks.query_gradient(sums), d_k, d_v
