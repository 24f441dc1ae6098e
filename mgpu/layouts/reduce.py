"""Plans for reductions: within each thread, then across lanes, then across warps."""

import dataclasses
import functools

from mgpu.layouts.digits import WARP_SIZE, Axis, Digit, Layout, Table, offsets

_LANE_BITS = WARP_SIZE.bit_length() - 1


@dataclasses.dataclass(frozen=True, eq=False)
class ReducePlan:
    """The steps of a reduction. Replicas take no part, so each element counts once.

    Each row of `groups` lists the source slots that fold into one slot of `result`. Then each thread combines with
    the lanes at the XOR `lane_distances`. What the warps then hold is an array of shape (parts, result size) in the
    layout `scattered`; converting it to `gathered` puts each thread's parts in consecutive runs of slots.
    """

    result: Layout
    groups: Table
    lane_distances: tuple[int, ...]
    scattered: Layout
    gathered: Layout

    @property
    def parts(self) -> int:
        """How many warps hold a part of each result."""
        return self.scattered.shape[0]

    @property
    def cost(self) -> float:
        """Roughly the issue slots that one warp spends, apart from the conversion across warps."""
        return self.groups.size + self.result.slots * (3 * len(self.lane_distances) + self.parts - 2)


@functools.lru_cache(maxsize=4096)
def plan_reduce(source: Layout, axes: tuple[int, ...], leave_mask: int = 0, op: str | None = None) -> ReducePlan:
    """Plans a reduction of `axes` that also finishes any pending one.

    Threads that differ in the bits of `leave_mask` keep their parts of the reduction named `op`. Raises `Straddle`
    if a digit lies across an edge of the reduced axes.
    """
    local = source.reduce(axes, local_only=True, op=source.unreduced_operation or op or "any")
    in_thread = [(digit, stride) for digit, stride in source.drop(axes) if digit.axis is not Axis.THREAD]
    kept, folded = offsets(d for d, stride in in_thread if stride), offsets(d for d, stride in in_thread if not stride)
    bits, slots = local.thread_bits(), local.along(Axis.ELEMENT, Axis.REGISTER)
    combined = [number for number, bit in enumerate(bits) if bit.partial and not leave_mask >> number & 1]
    warp_bits = [number for number in combined if number >= _LANE_BITS]
    finished = [dataclasses.replace(bit, partial=bit.partial and n not in combined) for n, bit in enumerate(bits)]

    plain = [Digit(2, Axis.THREAD, bit.stride) for bit in bits]
    parts_shape = (1 << len(warp_bits), local.size)
    if warp_bits and leave_mask & local.partial_mask:
        raise ValueError("A reduction cannot combine warps and leave other threads unreduced. Finish those too.")
    spread = [
        Digit(2, Axis.THREAD, local.size << warp_bits.index(n)) if n in warp_bits else bit
        for n, bit in enumerate(plain)
    ]
    return ReducePlan(
        result=Layout(local.shape, (*slots, *finished), local.unreduced_operation),
        groups=source.slots_at(kept[:, None] + folded),
        lane_distances=tuple(1 << number for number in combined if number < _LANE_BITS),
        scattered=Layout(parts_shape, (*slots, *spread)),
        gathered=Layout(parts_shape, (*slots, *plain, Digit(parts_shape[0], Axis.REGISTER, local.size))),
    )
