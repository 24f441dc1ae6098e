"""Barriers in shared memory (mbarriers), on which threads and asynchronous copies arrive."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any, Literal, get_args

from mgpu.ir import instructions as lane
from mgpu.ir import targets, types
from mgpu.ir.bindings import Value, ir
from mgpu.ir.values import getelementptr, memref_ptr
from mgpu.lang.core import marks
from mgpu.lang.core.control import Variable, when
from mgpu.lang.core.scalars import Scalar, all_of, convert, i32
from mgpu.lang.core.threads import Dimensions, ThreadSubset, cluster_idx, single_thread, vote
from mgpu.lang.core.trace import launch_shape
from mgpu.lang.memory.clusters import get_cluster_ptr
from mgpu.lang.memory.scratch import Arena, ScratchKind
from mgpu.lang.sync.tcgen05 import after_thread_sync, before_thread_sync

MAX_COUNT = (1 << 20) - 1
# `wait()` keeps one bit of phase for each barrier, in one register.
_MAX_TRACKED = 64

# What a barrier orders between the blocks of a cluster. Within a block, ordering everything costs nothing.
ArrivalOrders = Literal["all", "shared", "nothing"]
WaitOrders = Literal["all", "shared"]


def check_orders(orders: str, allowed: object) -> None:
    """Refuses an unknown value of `orders`."""
    if orders not in get_args(allowed):
        raise ValueError(f"orders must be {' or '.join(map(repr, get_args(allowed)))}, and is {orders!r}.")


def _acquire(orders: WaitOrders) -> dict[str, Any]:
    """Returns the attributes of a wait."""
    check_orders(orders, WaitOrders)
    return {"scope": "block" if launch_shape().cluster_size == 1 else "cluster", "orders": orders}


def check_count(count: int, what: str, least: int = 1, most: int = MAX_COUNT) -> None:
    """Refuses a static count that a barrier cannot hold."""
    if not isinstance(count, numbers.Integral) or not least <= int(count) <= most:
        raise ValueError(f"{what} must be an integer from {least} to {most:,}, and is {count!r}.")


def check_pending_groups(allow_groups: int) -> None:
    """Refuses what cannot be the count of asynchronous groups that a wait leaves unfinished."""
    if not isinstance(allow_groups, numbers.Integral) or int(allow_groups) < 0:
        raise ValueError(f"allow_groups must be a static count that is not negative, and is {allow_groups!r}.")


def check_barrier_offset(offset: Value | int, count: int) -> None:
    """Refuses a static index outside an array of barriers."""
    if not isinstance(offset, (Value, ir.OpView)) and not 0 <= offset < count:
        raise IndexError(f"Barrier offset {offset} is out of bounds for an array of {count}.")


def check_single_barrier(count: int) -> None:
    """Refuses an operation on a whole array of barriers."""
    if count != 1:
        raise ValueError(f"Operation is only valid for a single barrier, and this is an array of {count}. Index it.")


@dataclasses.dataclass(frozen=True, eq=False)
class BarrierRef:
    """An mbarrier, or an array of them to index.

    A phase completes once all the expected arrivals, and all the bytes announced to it, have come.
    """

    base_address: Value
    offset: Value
    phases: Variable | None
    num_barriers: int

    @staticmethod
    def initialize(barrier_memref: Value, arrival_count: int = 1) -> "BarrierRef":
        """Makes barriers of a row of i64 in shared memory. Synchronise the block before anything uses them."""
        targets.require("mbarrier", "A Barrier or a Ring", "Use mgpu.CtaBarrier, or the barriers of a thread group.")
        check_count(arrival_count, "A barrier's arrival count")
        (count,) = barrier_memref.type.shape
        phases = Variable(types.c(0, types.integer(32 if count <= 32 else 64))) if count <= _MAX_TRACKED else None
        barriers = BarrierRef(memref_ptr(barrier_memref), i32(0), phases, count)
        with single_thread():
            for barrier in barriers:
                lane.MBARRIER_INIT(barrier.get_ptr(), count=int(arrival_count))
        return barriers

    def __iter__(self) -> Iterator["BarrierRef"]:
        return (self[position] for position in range(self.num_barriers))

    def __getitem__(self, offset: Value | int) -> "BarrierRef":
        check_barrier_offset(offset, self.num_barriers)
        return dataclasses.replace(self, offset=i32(offset) + self.offset, num_barriers=1)

    def get_ptr(self) -> Value:
        """Returns the barrier's address."""
        check_single_barrier(self.num_barriers)
        return getelementptr(self.base_address, [self.offset], types.integer(64))

    @property
    def is_remote(self) -> bool:
        """Whether the barrier may belong to another block, which allows arrivals but not waits."""
        return bool(self.base_address.type == types.pointer_type(types.CLUSTER_SPACE))

    def remap_to_cluster(self, dim: Dimensions, idx: Value | int) -> "BarrierRef":
        """Returns the same barrier in the block whose coordinate along `dim` is `idx`."""
        return self.in_block(cluster_idx(dim, idx))

    def in_block(self, rank: Value | int) -> "BarrierRef":
        """Returns the same barrier in the block of that rank in the cluster."""
        return dataclasses.replace(self, base_address=get_cluster_ptr(self.base_address, rank))

    def arrive(
        self,
        arrival_count: int = 1,
        can_complete: bool = True,
        orders_tensor_core: bool = False,
        predicate: Value | None = None,
        scope: ThreadSubset = ThreadSubset.WARPGROUP,
        *,
        orders: ArrivalOrders = "all",
    ) -> None:
        """Arrives `arrival_count` times from each thread where `predicate` holds.

        Waiters come after the thread's earlier loads and stores, and those of threads that it has met at a barrier.
        On another block's barrier, `orders="shared"` is cheaper and covers only this block's shared memory, and
        `orders="nothing"` is free and only says that the thread has come this far.
        """
        check_count(arrival_count, "The number of arrivals")
        check_orders(orders, ArrivalOrders)
        if orders_tensor_core:
            before_thread_sync(sync_threads=predicate is not None, scope=scope)
        self._mark("arrival", predicate)
        if not can_complete and not self.is_remote:
            self._arrive(predicate, arrival_count, can_complete=False)
        elif arrival_count == 1 or targets.has("tma"):
            self._arrive(predicate, arrival_count, orders=orders)
        else:
            # Before sm_90, only an arrival that cannot complete the phase takes a count.
            self.arrive(arrival_count - 1, can_complete=False, predicate=predicate)
            self.arrive(predicate=predicate)

    def arrive_expect_tx(
        self, tx_count: int | Value, predicate: Value | None = None, tensor_core_order_scope: ThreadSubset | None = None
    ) -> None:
        """Arrives, and announces `tx_count` bytes that the phase must also wait for."""
        if tensor_core_order_scope is not None:
            before_thread_sync(sync_threads=predicate is not None, scope=tensor_core_order_scope)
        self._mark("copy", predicate)
        self._arrive(predicate, expected_bytes=_byte_count(tx_count))

    def complete_tx(self, tx_count: int | Value, predicate: Value | None = None) -> None:
        """Reports that `tx_count` of the announced bytes have come."""
        lane.MBARRIER_COMPLETE_TX(self.get_ptr(), _byte_count(tx_count), predicate=all_of(predicate))

    def wait_parity(self, parity: Value | int, orders_tensor_core: bool = False, *, orders: WaitOrders = "all") -> None:
        """Waits until the phase of that parity has completed. A new barrier counts as just past an odd phase.

        In a cluster, `orders="shared"` is cheaper, and covers only shared memory.
        """
        attributes, address, parity = _acquire(orders), self._local_ptr(), i32(parity)
        # A profile leaves out the waits that find their barrier open.
        with when(~self._is_past(parity, orders)) if marks.are_recorded() else contextlib.nullcontext():
            with marks.waiting("barrier", address):
                lane.MBARRIER_WAIT(address, parity, **attributes)
        if orders_tensor_core:
            after_thread_sync()

    def wait(self, orders_tensor_core: bool = False, *, orders: WaitOrders = "all") -> None:
        """Waits for the next phase that this thread has not yet waited for. `orders` is as for `wait_parity`."""
        phases = self._tracked_phases()
        parity, flipped = self.update_parities(phases.get())
        phases.set(flipped)
        self.wait_parity(parity, orders_tensor_core, orders=orders)

    def test_parity(
        self, parity: Value | int, orders_tensor_core: bool = False, scope: ThreadSubset = ThreadSubset.WARPGROUP
    ) -> Scalar:
        """Returns, without waiting, whether all the threads of `scope` saw the phase of that parity complete."""
        done = self._is_past(parity)
        if orders_tensor_core:
            after_thread_sync()
        return vote(done, scope)

    def test(self, orders_tensor_core: bool = False, scope: ThreadSubset = ThreadSubset.WARPGROUP) -> Scalar:
        """Returns whether `wait` would return at once. If so, this counts as that wait."""
        phases = self._tracked_phases()
        before = phases.get()
        done = self.test_parity(self.update_parities(before)[0], orders_tensor_core, scope)
        phases.set(before ^ (convert(done, before.type) << self.offset))
        return done

    def update_parities(self, parities: Value) -> tuple[Value, Value]:
        """Given a bit for each barrier of the array, returns this one's, and all of them with this one flipped."""
        mask = convert(1, parities.type) << convert(self.offset, parities.type)
        return (mask & parities) != 0, mask ^ parities

    def _is_past(self, parity: Value | int, orders: WaitOrders = "all") -> Scalar:
        (done,) = lane.MBARRIER_TEST(self._local_ptr(), i32(parity), results=[types.integer(1)], **_acquire(orders))
        return Scalar(done)

    def _mark(self, means: str, predicate: Value | None) -> None:
        if not self.is_remote and marks.are_recorded():
            marks.signal(means, self.get_ptr(), all_of(predicate))

    def _arrive(
        self,
        predicate: Value | None,
        count: int = 1,
        can_complete: bool = True,
        expected_bytes: Value | None = None,
        orders: ArrivalOrders = "all",
    ) -> None:
        # A release to the cluster waits for the thread's stores to global memory, which the other two orders do not.
        relaxed = True if self.is_remote and orders != "all" else None
        if relaxed and orders == "shared":
            lane.RELEASE_FENCE(scope="cluster", orders="shared", predicate=all_of(predicate))
        address, guard = self.get_ptr(), all_of(predicate)
        lane.MBARRIER_ARRIVE(
            address, expected_bytes, count=int(count), can_complete=can_complete, relaxed=relaxed, predicate=guard
        )

    def _local_ptr(self) -> Value:
        if self.is_remote:
            raise ValueError("A block can wait only on its own barriers. Wait on the one that was remapped.")
        return self.get_ptr()

    def _tracked_phases(self) -> Variable:
        if self.phases is None:
            raise ValueError(f"wait() tracks arrays of up to {_MAX_TRACKED} barriers. Use wait_parity, or two arrays.")
        return self.phases


def _byte_count(count: int | Value) -> Value:
    targets.require("tma", "Counting bytes on a barrier")
    if not isinstance(count, Value):
        check_count(count, "The bytes counted on a barrier", least=0)
    return i32(count)


def check_barrier_array(arrival_count: int, num_barriers: int) -> None:
    """Refuses scratch for mbarriers that could never complete, or for none or absurdly many."""
    check_count(arrival_count, "arrival_count")
    check_count(num_barriers, "num_barriers", most=1024)


def barrier_words(arena: Arena, count: int) -> Value:
    """Takes the memory of `count` mbarriers, whose initialisation the block must see before the body starts."""
    arena.needs_sync = True
    return arena.control_words(count, types.integer(64))


@dataclasses.dataclass(frozen=True)
class Barrier(ScratchKind):
    """Scratch for `num_barriers` mbarriers, each of whose phases takes `arrival_count` arrivals."""

    arrival_count: int
    num_barriers: int = 1
    orders_tensor_core: bool = False

    def __post_init__(self) -> None:
        check_barrier_array(self.arrival_count, self.num_barriers)

    def allocate(self, arena: Arena) -> BarrierRef:
        return BarrierRef.initialize(barrier_words(arena, self.num_barriers), self.arrival_count)
