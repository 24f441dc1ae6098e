"""Combining one value from each of the threads that share a row, which may span a cluster."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import mgpu
from mgpu.ops.rows.plan import Plan
from mgpu.ops.warpgroups import WARPS

COMBINE = {"add": operator.add, "max": mgpu.maximum}
_MOST_VALUES = 3
_SEND = "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [$0], $1, [$2];"


def exchange_scratch(plan: Plan) -> Any:
    """Returns two mailboxes, used in turn: a warp can be one round ahead of the others, but not two."""
    senders = plan.blocks * plan.warpgroups * WARPS
    return jax.ShapeDtypeStruct((2, _MOST_VALUES, senders), np.float32), mgpu.Barrier(1, 2) if plan.blocks > 1 else None


class Exchange:
    """Each warp posts its value to every block. Every warp then combines them all, in the same order."""

    def __init__(self, plan: Plan, scratch: Any) -> None:
        self._plan, (self._mailboxes, self._delivered) = plan, scratch
        self._turn = mgpu.Variable(0)

    def combine(self, op: str, values: Sequence[Any]) -> list[Any]:
        """Returns, in all of a row's threads, the sum or the maximum of each of up to three f32 scalars."""
        plan, combine = self._plan, COMBINE[op]
        values = [mgpu.warp_tree_reduce(value, combine, min(plan.lanes, mgpu.WARP_SIZE)) for value in values]
        senders = plan.blocks * plan.threads_per_row // mgpu.WARP_SIZE
        if senders <= 1:
            return values
        turn = self._turn.get()
        self._turn.set(turn ^ 1)
        boxes = [mgpu.memref_slice(self._mailboxes, (turn, number)) for number in range(len(values))]
        if plan.blocks == 1:
            with mgpu.single_thread(mgpu.ThreadSubset.WARP):
                for value, box in zip(values, boxes, strict=True):
                    mgpu.memref_store(value, box, mgpu.warp_idx())
            mgpu.block_barrier()
        else:
            self._post_to_cluster(values, boxes, self._delivered[turn])
        lanes = min(senders, mgpu.WARP_SIZE)
        own = mgpu.warp_idx() // senders * senders + mgpu.lane_idx() % lanes
        parts = [[mgpu.memref_load(box, own + first) for first in range(0, senders, lanes)] for box in boxes]
        return [mgpu.warp_tree_reduce(functools.reduce(combine, part), combine, lanes) for part in parts]

    def _post_to_cluster(self, values: Sequence[Any], boxes: Sequence[Any], delivered: Any) -> None:
        plan, peer = self._plan, mgpu.lane_idx()
        warps = plan.threads_per_row // mgpu.WARP_SIZE
        delivered.arrive_expect_tx(4 * len(values) * plan.blocks * warps, predicate=mgpu.single_thread_predicate())
        with mgpu.when(peer < plan.blocks):
            for value, box in zip(values, boxes, strict=True):
                place = mgpu.memref_slice(box, mgpu.ds(mgpu.cluster_idx() * warps + mgpu.warp_idx(), 1))
                address = mgpu.memref_ptr(mgpu.get_cluster_ref(place, "x", peer))
                mgpu.inline_ptx(_SEND, address, value, delivered.remap_to_cluster("x", peer).get_ptr())
        delivered.wait()
