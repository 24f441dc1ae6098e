"""Attention's forward pass on Hopper: persistent and warp-specialised.

One warp streams keys and values. Each other warpgroup holds 64 queries, and hides its softmax twice over: under its
own product of the previous weights and values, and under the other warpgroups' products, with which it takes turns.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import mgpu
from mgpu import FragmentedArray, WGMMAAccumulator
from mgpu.ops.flash.online_softmax import OnlineSoftmax, along_rows, any_in_warp
from mgpu.ops.flash.problem import Problem, strips
from mgpu.ops.flash.tiles import (
    SWIZZLE,
    WGMMA_ROWS,
    TileOrder,
    load_tile,
    part_of,
    shared_tile,
    store_rows,
    transposed,
)

# Registers for the producer's and each consumer's threads, by the number of consumers.
REGISTERS = {2: (24, 240), 3: (32, 160), 4: (24, 112)}


@dataclasses.dataclass(frozen=True)
class ForwardConfig:
    """The shape of the kernel."""

    consumers: int
    block_keys: int
    stages: int = 2
    # Blocks with neighbouring queries, which share their keys and values by multicast.
    cluster: int = 1
    queries_in_registers: bool = False
    take_turns: bool = True
    # How far, in powers of two, a weight may pass 1 before the output is rescaled. None rescales at every step.
    slack: float | None = 8
    speculate: int = 0
    clusters: int = 0


def choose_forward_config(problem: Problem) -> ForwardConfig:
    """Returns the configuration that was measured to be fastest for such a problem."""
    return {64: ForwardConfig(3, 128), 128: ForwardConfig(2, 128), 256: ForwardConfig(2, 80)}[problem.head_size]


def hopper_forward(problem: Problem, config: ForwardConfig, operands: Any) -> Callable[..., Any]:
    """Returns the kernel that takes `operands`, which are q, k, v and the lengths, and gives `problem.results`."""
    block_queries, block_keys = config.consumers * WGMMA_ROWS, config.block_keys
    cluster_queries = config.cluster * block_queries
    order = TileOrder.of_queries(problem, cluster_queries)
    clusters = min(order.count, config.clusters or mgpu.current_target().multiprocessors // config.cluster)

    def attention(ctx: mgpu.LaunchContext, q: Any, k: Any, v: Any, lengths: Any, *rest: Any) -> None:
        out, lse, (query_ring, key_ring, value_ring, turns) = rest
        warpgroup = mgpu.warpgroup_idx()
        cluster, rank = divmod(mgpu.block_idx(), config.cluster)

        def load(example: Any, tile: Any, head: Any) -> None:
            first, count = problem.band(lengths, example).blocks(tile * cluster_queries, cluster_queries, block_keys)

            def load_block(array: Any, ring: mgpu.RingRef, block: Any) -> None:
                slot, corner = ring.produce(), (example, block * block_keys, head // problem.group)
                load_tile(ctx, array, corner, slot.buffers, slot.full, collective="x")

            load_block(k, key_ring, first)
            slot = query_ring.produce()
            load_tile(ctx, q, (example, tile * cluster_queries + rank * block_queries, head), slot.buffers, slot.full)
            with mgpu.loop(count, unroll=False) as step:
                with mgpu.when(step + 1 < count):
                    load_block(k, key_ring, first + step + 1)
                load_block(v, value_ring, first + step)

        def attend(example: Any, tile: Any, head: Any) -> None:
            band = problem.band(lengths, example)
            first, count = band.blocks(tile * cluster_queries, cluster_queries, block_keys)
            row = tile * cluster_queries + rank * block_queries + warpgroup * WGMMA_ROWS
            queries = part_of(query_ring.consume().buffers, mgpu.ds(warpgroup * WGMMA_ROWS, WGMMA_ROWS))
            if config.queries_in_registers:
                queries = FragmentedArray.load_tiled(queries, SWIZZLE)
                query_ring.release()

            def start_scores(keys: Any) -> WGMMAAccumulator:
                scores = WGMMAAccumulator.zero(WGMMA_ROWS, block_keys)
                scores = mgpu.wgmma(scores, queries, transposed(keys), accumulate=False)
                mgpu.wgmma_commit()
                return scores

            def start_output(output: WGMMAAccumulator, weights: FragmentedArray) -> WGMMAAccumulator:
                output = mgpu.wgmma(output, weights, value_ring.consume().buffers)
                mgpu.wgmma_commit()
                return output

            def weigh(softmax: OnlineSoftmax, scores: WGMMAAccumulator, block: Any) -> Any:
                key_ring.release(after_wgmma=True)
                visible = band.masked(problem.oriented(scores.value), row, block * block_keys)
                return softmax.absorb(visible, problem.exponent_scale, config.slack or 0)

            def step(block: Any, carry: Any) -> Any:
                softmax, weights, output = carry
                keys = key_ring.consume().buffers
                if config.take_turns:
                    turns[warpgroup].arrive_and_wait()
                scores = start_scores(keys)
                output = start_output(output, weights)
                if config.take_turns:
                    turns[(warpgroup + 1) % config.consumers].arrive()
                mgpu.wgmma_wait(1)
                if config.speculate:
                    key_ring.release(after_wgmma=True)
                    visible = band.masked(problem.oriented(scores.value), row, block * block_keys)
                    guess = visible.fma(problem.exponent_scale, along_rows(-softmax.peak, visible)).exp2(approx=True)
                    one, *others = strips(guess)
                    added = sum(others, one)
                    guess = mgpu.optimization_barrier(guess.astype(problem.dtype))

                    def redo() -> Any:
                        state, weights, correction = softmax.absorb(
                            mgpu.optimization_barrier(visible), problem.exponent_scale
                        )
                        mgpu.wgmma_wait(0)
                        values = output.value
                        values = WGMMAAccumulator.from_registers(values * along_rows(correction, values))
                        return state, weights.astype(problem.dtype), values

                    kept = softmax._replace(parts=softmax.parts + added), guess, output
                    carry = mgpu.if_else(any_in_warp(added > 1024), redo, lambda: kept)
                    mgpu.wgmma_wait(0)
                    value_ring.release(after_wgmma=True)
                    return carry
                softmax, weights, correction = weigh(softmax, scores, block)
                # Left alone, LLVM would put the exponentials after the wait, where nothing hides them.
                weights, parts = mgpu.optimization_barrier(weights, softmax.parts)
                output = rescaled(output, correction)
                value_ring.release(after_wgmma=True)
                weights = mgpu.optimization_barrier(weights)
                return softmax._replace(parts=parts), weights.astype(problem.dtype), output

            scores = start_scores(key_ring.consume().buffers)
            mgpu.wgmma_wait(0)
            softmax, weights, _ = weigh(OnlineSoftmax.start(WGMMA_ROWS, mgpu.WGMMA_LAYOUT), scores, first)
            carry = softmax, weights.astype(problem.dtype), WGMMAAccumulator.zero(WGMMA_ROWS, problem.head_size)
            start = first + 1
            if config.speculate == 2:
                pairs = mgpu.fori(first + count - 1, carry, start=start, step=2, unroll=False)
                carry = pairs(lambda block, carry: step(block + 1, step(block, carry))).results
                start = first + count - (count - 1) % 2
            softmax, weights, output = mgpu.fori(first + count, carry, start=start, unroll=False)(step).results
            if not config.queries_in_registers:
                query_ring.release(after_wgmma=True)
            output = start_output(output, weights)
            mgpu.wgmma_wait(0)
            value_ring.release(after_wgmma=True)
            normalized, log_total = softmax.finish()
            store_rows(normalized(output.value), out, (example, row, head))
            store_rows(log_total, lse, (example, row, head))

        def rescaled(output: WGMMAAccumulator, correction: FragmentedArray) -> Any:
            def rescale() -> WGMMAAccumulator:
                mgpu.wgmma_wait(0)
                values = output.value
                return WGMMAAccumulator.from_registers(values * along_rows(correction, values))

            output = mgpu.if_else(any_in_warp(correction != 1), rescale, lambda: output)
            mgpu.wgmma_wait(0)
            return output

        def produce() -> None:
            mgpu.set_max_registers(REGISTERS[config.consumers][0], action="decrease")
            with mgpu.when(mgpu.warp_idx() % 4 == 0):
                order.for_each(cluster, clusters, load)

        def consume() -> None:
            mgpu.set_max_registers(REGISTERS[config.consumers][1], action="increase")
            turns[0].arrive(predicate=warpgroup == config.consumers - 1)
            order.for_each(cluster, clusters, attend)
            with mgpu.when(warpgroup == 0):
                turns[0].arrive_and_wait()

        mgpu.if_else(warpgroup == config.consumers, produce, consume)

    keys = shared_tile(block_keys, problem.head_size, problem.dtype)
    scratch = (
        mgpu.Ring(shared_tile(block_queries, problem.head_size, problem.dtype), 1, consumers=config.consumers),
        *2 * [mgpu.Ring(keys, config.stages, consumers=config.consumers, collective_dims=("x",))],
        mgpu.CtaBarrier(2 * mgpu.WARPGROUP_SIZE, config.consumers),
    )
    grid, block = (clusters * config.cluster, 1, 1), ((config.consumers + 1) * mgpu.WARPGROUP_SIZE, 1, 1)
    return mgpu.as_gpu_kernel(
        attention, grid, block, operands, problem.results, scratch, cluster=(config.cluster, 1, 1)
    )
