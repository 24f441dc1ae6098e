"""A plan in words, for `mgpu.explain`."""

from collections.abc import Iterator, Mapping

from mgpu.dialect.schedule.overlap import Overlap
from mgpu.dialect.schedule.plan import Plan
from mgpu.dialect.schedule.warpgroups import describe
from mgpu.ir import locations
from mgpu.ir.bindings import Operation

_ISSUERS = {"producer": "by the producer", "ahead": "by the consumers, ahead of its use", "in place": "where it stands"}


def notes(plan: Plan, overlaps: Mapping[Operation, Overlap | str]) -> tuple[str, ...]:
    """Returns the decisions about the whole kernel under their keywords, and then those about each line."""
    by_line = sorted(_about_ops(plan, overlaps), key=lambda entry: plan.body.position[entry[0]])
    lines = dict.fromkeys(f"    {locations.source_line(op.location)}: {text}" for op, text in by_line)
    return ("Schedule:", *(f"    {text}" for text in _about_kernel(plan)), *lines, "Layouts:")


def _about_kernel(plan: Plan) -> Iterator[str]:
    order, lane_level = plan.order, plan.body.lane_level
    why = f", since {locations.source_line(lane_level.location)} is lane-level code" if lane_level else ""
    yield f"warpgroups={plan.consumers}: each of their threads has up to {plan.registers} registers{why}"
    yield f"specialize={bool(plan.produced)}: " + (
        "one more warpgroup starts loads" if plan.produced else "no producer"
    )
    if plan.occupancy:
        yield f"occupancy={plan.occupancy}: the registers leave room for that many blocks on a multiprocessor"
    if order.persistent:
        yield f"persistent=True: {order.launch_grid[0]} blocks take the points of the grid in turn"
    else:
        yield "persistent=False: each point of the grid has a block of its own"
    if order.raster:
        yield f"raster={order.raster}: blocks that run together lie in groups of that many along x"
    else:
        yield "raster=None: blocks run in the order of the grid, with x fastest"
    if order.multicast is None:
        yield "multicast=False: each block makes its own loads"
    else:
        yield f'multicast="{"xyz"[order.multicast]}": pairs of blocks share the loads that they have in common'
    for dim in order.reversed_dims:
        yield f"{'xyz'[dim]} is taken from its end, since later blocks have longer loops"


def _about_ops(plan: Plan, overlaps: Mapping[Operation, Overlap | str]) -> Iterator[tuple[Operation, str]]:
    for op, why in plan.why_direct.items():
        if why:
            yield op, f"{describe(op.result)} is loaded straight into registers: {why}"
            if op in plan.prefetched:
                yield op, "it is fetched into the L2 cache when the block starts (prefetch=True)"
            continue
        slot = plan.slots[op]
        ring = plan.rings[slot]
        means = f'loads="{slot.method}", stages={ring.stages}{", multicast" * ring.multicast[slot.loads.index(op)]}'
        yield op, "; ".join((f"{describe(op.result)} is copied {_ISSUERS[slot.issuer]} ({means})", *slot.why))
    for op, product in plan.products.items():
        (m, n, k), places = product.shape[:3], ["registers" if product.a_in_registers else "shared memory"]
        total = "tensor memory" if product.unit == "tcgen05" else "registers"
        yield op, f'each warpgroup multiplies {m} by {n} by {k} (unit="{product.unit}"), from {places[0]} into {total}'
        for tile in (x for x in list(op.operands)[:2] if x in plan.operands):
            yield op, f"{describe(tile)} is computed, and goes through shared memory"
    for loop, overlap in overlaps.items():
        if isinstance(overlap, str):
            yield loop, f"each step of this loop waits for its own products (overlap=False): {overlap}"
            continue
        yield from ((op, "it stays in flight while the next step starts (overlap=True)") for op in overlap.in_flight)
        if overlap.deferred is not None:
            yield overlap.deferred, "it is deferred, and runs beside the next step's arithmetic (overlap=True)"
    for op, buffers in plan.exchanges.items():
        for buffer in buffers:
            yield op, f"the warpgroups exchange {buffer.dtype}{list(buffer.shape)} through shared memory"
    for op, why in plan.why_stored_directly.items():
        tile = describe(op.operands[len(op.operands) - 1])
        means = f'straight from registers (stores="direct"): {why}' if why else 'through shared memory (stores="tma")'
        yield op, f"{tile} is stored {means}"
