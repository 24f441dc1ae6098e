"""The schedule pass: from what a block computes to what each of its warpgroups runs.

    body                                producer                    each consumer, on its part of every tile
    for k in steps:                     for k in steps:             for k in steps:
        acc += dot(a[k], b[k])              wait for a free slot        wait for a full slot, and start the product
    out[...] = f(acc)                       start TMA into it           wait for the one before, and free its slot
                                                                    store f(acc) through shared memory

`plan` decides everything first, with `sharing`, `warpgroups`, `loads`, `prefetch`, `block_order` and `overlap`. The
pass then builds a new kernel, in which each role replays the ops that it needs. Tiles stay tiles, for inference
to lay out.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from mgpu.dialect import tiles
from mgpu.dialect.schedule import remarks, rings
from mgpu.dialect.schedule.body import Body
from mgpu.dialect.schedule.consumer import Consumer, Resources
from mgpu.dialect.schedule.overlap import Overlap, choose_overlaps
from mgpu.dialect.schedule.parts import Team
from mgpu.dialect.schedule.plan import STORE_BUFFERS, Plan, make_plan
from mgpu.dialect.schedule.prefetch import Prefetcher
from mgpu.dialect.schedule.products import MOST_RUNNING, TensorMemory
from mgpu.ir import errors
from mgpu.ir.bindings import Operation, Value
from mgpu.ir.program import Program
from mgpu.lang.core.control import Variable, if_else, when
from mgpu.lang.core.threads import WARPS_IN_WARPGROUP, warp_idx, warpgroup_barrier, warpgroup_idx
from mgpu.lang.core.trace import KernelTrace, current_trace
from mgpu.lang.launch.context import LaunchContext
from mgpu.lang.launch.kernel import build_kernel
from mgpu.lang.launch.reallocation import set_max_registers
from mgpu.lang.launch.spec import KernelSpec, LoweringSemantics
from mgpu.lang.memory.refs import Ref
from mgpu.lang.memory.scratch import Union
from mgpu.lang.sync.barriers import Barrier
from mgpu.lang.sync.cta_barriers import CtaBarrier
from mgpu.lang.tensor_cores.tcgen05.allocation import TMEM
from mgpu.layouts import WARPGROUP_SIZE


def schedule(program: Program) -> Program:
    """Returns the tile-level kernel that runs a `mgpu.tile.kernel`."""
    if program.schedule is None:
        raise ValueError("Only the body of a mgpu.tile.kernel can be scheduled, and only once.")
    with program.editing():
        tiles.verify(program.function)
        errors.verify(program.module.operation)
        plan = make_plan(Body(program), program.schedule)
        overlaps = choose_overlaps(plan)
        kernel = _Kernel(plan, {loop: x for loop, x in overlaps.items() if isinstance(x, Overlap)})
        arrays = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(Ref, plan.body.block.arguments))
        spec = KernelSpec(
            kernel.body,
            plan.order.launch_grid,
            ((plan.consumers + bool(plan.produced)) * WARPGROUP_SIZE, 1, 1),
            arrays,
            (),
            kernel.scratch(),
            cluster=plan.order.cluster,
            kernel_name=program.name,
            thread_semantics=LoweringSemantics.Warpgroup,
        )
        built = build_kernel(spec, program.target)
        return dataclasses.replace(
            built,
            consumers=plan.consumers,
            occupancy=plan.occupancy,
            notes=(*program.notes, *remarks.notes(plan, overlaps)),
            **{
                name: getattr(program, name)
                for name in ("defined_at", "partial_outputs", "updates_whole_words", "pass_inputs")
            },
        )


class _Kernel:
    """The scratch and the body of the scheduled kernel."""

    def __init__(self, plan: Plan, overlaps: Mapping[Operation, Overlap]) -> None:
        self._plan, self._overlaps = plan, overlaps
        self._rings = list(dict.fromkeys(plan.rings.values()))
        self._exchanges = list(dict.fromkeys(buffer for group in plan.exchanges.values() for buffer in group))

    def scratch(self) -> dict[str, Any]:
        """Returns the scratch, under the names that the simulator's findings will use."""
        plan, count = self._plan, self._plan.consumers
        accumulators = {x.accumulator: x.shape for x in plan.products.values() if x.accumulator is not None}
        return {
            "rings": [rings.scratch_for(ring, count) for ring in self._rings],
            "operands": {place.number: place.buffer.array() for place in plan.operands.values()},
            "stores": [piece.array(count, STORE_BUFFERS) for piece in plan.store_pieces],
            "exchanges": Union([buffer.array() for buffer in self._exchanges]),
            "consumers": CtaBarrier(count * WARPGROUP_SIZE) if count > 1 else None,
            "accumulators": [[TMEM(x[:2], x.accumulator)] * count for _, x in sorted(accumulators.items())],
            "products": Barrier(1, count * MOST_RUNNING) if accumulators else None,
        }

    def body(self, ctx: LaunchContext, *refs: Any) -> None:
        """Gives each warpgroup its role."""
        plan, (*arrays, scratch) = self._plan, refs
        program = plan.body.program
        # Lane-level code keeps the named barriers that it reserved.
        current_trace().next_barrier = max(current_trace().next_barrier, KernelTrace.resume(program).next_barrier)
        produce, consume = (functools.partial(role, ctx, arrays, scratch) for role in (self._produce, self._consume))
        if plan.produced:
            if_else(warpgroup_idx() == plan.consumers, produce, consume)
        else:
            consume()

    def _produce(self, ctx: LaunchContext, arrays: Sequence[Value], scratch: dict[str, Any]) -> None:
        plan, refs = self._plan, dict(zip(self._rings, scratch["rings"], strict=True))
        if plan.producer_registers:
            set_max_registers(plan.producer_registers, action="decrease")
        # One warp can start all the loads. The role takes a whole warpgroup because `setmaxnreg` does.
        with when(warp_idx() % WARPS_IN_WARPGROUP == 0), plan.order.each_item() as coordinates:
            rings.Producer(plan, ctx, refs, arrays, coordinates).block(plan.body.block)

    def _consume(self, ctx: LaunchContext, arrays: Sequence[Value], scratch: dict[str, Any]) -> None:
        plan, warpgroup = self._plan, warpgroup_idx()
        if plan.producer_registers:
            set_max_registers(plan.registers, action="increase")
        meet = warpgroup_barrier if scratch["consumers"] is None else scratch["consumers"].arrive_and_wait
        team = Team(warpgroup, meet, dict(zip(self._exchanges, scratch["exchanges"], strict=True)))
        resources = Resources(
            ctx,
            dict(zip(self._rings, scratch["rings"], strict=True)),
            scratch["operands"],
            dict(zip(plan.store_pieces, scratch["stores"], strict=True)),
            Variable(0),
            TensorMemory(scratch["accumulators"], scratch["products"], warpgroup) if scratch["accumulators"] else None,
        )
        with plan.order.each_item() as coordinates:
            threads = plan.consumers * WARPGROUP_SIZE
            Prefetcher(plan.body, plan.prefetched, threads, arrays, coordinates).block(plan.body.block)
            Consumer(plan, self._overlaps, team, resources, arrays, coordinates).block(plan.body.block)
