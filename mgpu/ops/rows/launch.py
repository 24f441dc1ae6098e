"""Running a body on each row of some matrices."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import mgpu
from mgpu import FragmentedArray
from mgpu.ops.rows.exchange import Exchange, exchange_scratch
from mgpu.ops.rows.plan import Plan, choose_plan
from mgpu.ops.rows.row import Place, Row

_SUMMED_AT_ONCE = 64


def over_rows(
    body: Callable[..., Any],
    operands: Mapping[str, jax.Array],
    results: Sequence[Any],
    *,
    others: Sequence[jax.Array] = (),
    column_sums: Sequence[Any] = (),
    plan: Plan | None = None,
) -> tuple[jax.Array, ...]:
    """Calls `body(row, *others, *results)` for each row, with references. Returns the results and the column sums.

    `operands` are matrices of one shape, and vectors that all rows share. For each dtype in `column_sums`, the body
    returns a function of a chunk, which is summed over the rows.
    """
    matrices = {name: x for name, x in operands.items() if x.ndim == 2}
    rows, length = shape = next(iter(matrices.values())).shape
    dtypes = [x.dtype for x in matrices.values()]
    plan = plan or choose_plan(length, dtypes, sums_columns=bool(column_sums))
    height = plan.shape[0]
    teams = tiles = mgpu.ceil_div(rows, height)
    if plan.resident_blocks:
        teams = min(tiles, max(1, mgpu.current_target().multiprocessors * plan.resident_blocks // plan.blocks))
    laps = mgpu.ceil_div(tiles, teams)
    teams = mgpu.ceil_div(tiles, laps)

    def kernel(ctx: mgpu.LaunchContext, refs: Any, other_refs: Any, outputs: Any, partials: Any, scratch: Any) -> None:
        staging, exchange = scratch[0], Exchange(plan, scratch[1])
        # A block waits for all that it is sent. A barrier would also wait for its stores, and cost 15% of the time.
        ctx.exit_without_cluster()
        team, part = divmod(mgpu.block_idx(), plan.blocks)

        def place_of(lap: Any) -> Place:
            return Place(plan, shape, (lap * teams + team) * height, part, laps * teams * height > rows)

        def keep_in_registers() -> None:
            home = place_of(0)
            vectors = {name: home.load(ref, 0) for name, ref in refs.items() if name not in matrices}

            def load(lap: Any) -> Any:
                return {name: place_of(lap).load(refs[name], 0) for name in matrices}

            def visit(lap: Any, carry: Any) -> Any:
                (held, totals), place = carry, place_of(lap)
                # The next row's loads are in flight while this one is worked on.
                following = mgpu.if_else(lap + 1 < laps, lambda: load(lap + 1), lambda: held) if laps > 1 else held
                row = Row(place, lambda name, _: (held | vectors)[name], exchange)
                terms = [
                    place.or_else(f(row.chunk(0)), 0.0, place.inside(0)) for f in body(row, *other_refs, *outputs) or ()
                ]
                return following, [total + term for total, term in zip(totals, terms, strict=True)]

            carry = load(0), [FragmentedArray.splat(mgpu.c(0, np.float32), plan.shape, plan.layout) for _ in partials]
            _, totals = mgpu.fori(mgpu.c(laps, np.int32), carry, unroll=False)(visit).results
            for total, partial in zip(totals, partials, strict=True):
                total.store_untiled(home.window(partial, 0), mask=home.inside(0, check_rows=False))

        def visit_in_chunks(lap: Any) -> None:
            place = place_of(lap)

            def staged(name: str, chunk: Any) -> Any:
                return mgpu.memref_slice(staging[name], (chunk, mgpu.warpgroup_idx()))

            def stage(chunk: Any, _: None) -> None:
                for name in staging:
                    source = place.window(refs[name], chunk)
                    mgpu.cp_async(source, staged(name, chunk), layout=plan.layout, mask=place.inside(chunk))

            def fetch(name: str, chunk: Any) -> FragmentedArray:
                if name in staging:
                    return FragmentedArray.load_untiled(staged(name, chunk), layout=plan.layout, optimized=False)
                return place.load(refs[name], chunk)

            def add_to_partials(number: Any, _: None) -> None:
                chunk, in_columns = row.chunk(number), place.inside(number, check_rows=False)
                for function, partial in zip(functions, partials, strict=True):
                    window = place.window(partial, number, team * height)
                    has_total = lap > 0 if in_columns is None else in_columns & (lap > 0)
                    total = FragmentedArray.load_untiled(window, layout=plan.layout, mask=has_total)
                    term = place.or_else(function(chunk), 0.0, place.inside(number))
                    (total + term).store_untiled(window, mask=in_columns)

            if staging:
                place.over_chunks(stage)
                mgpu.await_cp_async()
            row = Row(place, fetch, exchange)
            if functions := body(row, *other_refs, *outputs):
                place.over_chunks(add_to_partials)

        if plan.chunks == 1:
            keep_in_registers()
        else:
            with mgpu.loop(mgpu.c(laps, np.int32), unroll=False) as lap:
                visit_in_chunks(lap)

    buffer = (plan.chunks, plan.warpgroups, *plan.shape)
    staging = {name: jax.ShapeDtypeStruct(buffer, x.dtype) for name, x in matrices.items() if plan.staged}
    partial = jax.ShapeDtypeStruct((teams * height, length), np.float32)
    inputs = dict(operands), tuple(others)
    outputs, partials = mgpu.as_gpu_kernel(
        kernel,
        grid=(teams * plan.blocks, 1, 1),
        block=(plan.warpgroups * mgpu.WARPGROUP_SIZE, 1, 1),
        cluster=(plan.blocks, 1, 1),
        in_shape=inputs,
        out_shape=(tuple(results), (partial,) * len(column_sums)),
        smem_scratch_shape=(staging, exchange_scratch(plan)),
        kernel_name=body.__name__,
    )(*inputs)
    return (*outputs, *(_sum_columns(x, dtype) for x, dtype in zip(partials, column_sums, strict=True)))


def _sum_columns(matrix: jax.Array, dtype: Any) -> jax.Array:
    """Adds up rows in a tree, so that the order is the same in every run."""
    rows, length = matrix.shape
    bands, width = mgpu.ceil_div(rows, _SUMMED_AT_ONCE), mgpu.ceil_div(length, mgpu.WARPGROUP_SIZE)
    result = jax.ShapeDtypeStruct((bands, length), dtype if bands == 1 else np.float32)

    def sum_columns(ctx: mgpu.LaunchContext, source: Any, out: Any, _: Any) -> None:
        band, across = divmod(mgpu.block_idx(), width)
        column = across * mgpu.WARPGROUP_SIZE + mgpu.thread_idx()
        with mgpu.when(column < length):
            numbers = [band * _SUMMED_AT_ONCE + i for i in range(min(rows, _SUMMED_AT_ONCE))]
            values = [mgpu.memref_load(source, (mgpu.minimum(row, rows - 1), column)) for row in numbers]
            total: Any = sum(mgpu.select(row < rows, value, 0.0) for row, value in zip(numbers, values, strict=True))
            mgpu.memref_store(total.astype(result.dtype), out, (band, column))

    sums = mgpu.as_gpu_kernel(sum_columns, (bands * width, 1, 1), (mgpu.WARPGROUP_SIZE, 1, 1), matrix, result, ())(
        matrix
    )
    return sums[0] if bands == 1 else _sum_columns(sums, dtype)
