"""The `ctx` that a kernel's body receives: asynchronous copies and profiler marks."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from mgpu.ir import targets
from mgpu.ir.bindings import Module, Value
from mgpu.lang.copies import cp_async
from mgpu.lang.copies.tma import copies, gather, im2col
from mgpu.lang.copies.tma.options import AsyncCopyImplementation, CopyPartition, OOBFillMode, swizzle_bytes
from mgpu.lang.core.scalars import all_of
from mgpu.lang.core.threads import Dimensions, ThreadSubset, single_thread_predicate, synchronize
from mgpu.lang.core.trace import current_trace, launch_shape
from mgpu.lang.memory.addresses import is_smem_ref, ref_type
from mgpu.lang.memory.transforms import MemRefTransform, as_transforms
from mgpu.lang.sync.barriers import BarrierRef

_Transforms = MemRefTransform | Sequence[MemRefTransform]


class _Default(enum.Enum):
    ONE_THREAD_PER_WARPGROUP = enum.auto()


_Predicate = Value | bool | _Default | None


class GlobalBroadcast:
    """A `gmem_peer_id` that stands for every GPU. Like any other, it is refused."""


GLOBAL_BROADCAST = GlobalBroadcast()


def _issuer(predicate: _Predicate) -> Value | None:
    if predicate is _Default.ONE_THREAD_PER_WARPGROUP:
        return single_thread_predicate(ThreadSubset.WARPGROUP)
    return all_of(predicate)


def _refuse_other_gpus(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} reaches another GPU's memory, and a kernel can use only its own GPU's. Peer ids that can't be "
        "recomputed on the host are unsupported, and so are those that can. Exchange data with JAX's collectives."
    )


def _is_load(src_ref: Value, dst_ref: Value) -> bool:
    for gmem, smem in ((src_ref, dst_ref), (dst_ref, src_ref)):
        if ref_type(gmem).memory_space is None and is_smem_ref(smem):
            return gmem is src_ref
    raise ValueError("An asynchronous copy goes between global memory and this block's shared memory, either way.")


def _check_load_barrier(barrier: object) -> BarrierRef:
    if not isinstance(barrier, BarrierRef) or barrier.is_remote:
        raise ValueError(
            "A TMA load reports to `barrier`, which must be one of this block's mgpu.Barrier scratch. In a tile-level "
            "body, use mgpu.dialect.async_load, or pass the barrier's `barrier_ref`."
        )
    return barrier


def _refuse_given(kind: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{kind} takes no `{name}`. Leave it out.")


class LaunchContext:
    """A kernel's handle on its launch."""

    def __init__(self, module: Module, profiler: Any = None) -> None:
        self.module = module
        self.profiler = profiler
        self.cluster_size = launch_shape().cluster

    @contextlib.contextmanager
    def named_region(self, name: str) -> Iterator[None]:
        """Marks the enclosed code, or a function, in the profiler's trace. Without a `prof_spec` it costs nothing."""
        with contextlib.nullcontext() if self.profiler is None else self.profiler.record(name):
            yield

    def async_copy(
        self,
        *,
        src_ref: Value,
        dst_ref: Value,
        gmem_slice: Any = (),
        gmem_transform: _Transforms = (),
        gmem_peer_id: object = None,
        barrier: BarrierRef | None = None,
        swizzle: int | None = None,
        arrive: bool | None = None,
        collective: Dimensions | None = None,
        leader_tracked: CopyPartition | None = None,
        predicate: _Predicate = _Default.ONE_THREAD_PER_WARPGROUP,
        reduction_op: str | None = None,
        implementation: AsyncCopyImplementation = AsyncCopyImplementation.TMA,
        oob_mode: OOBFillMode = OOBFillMode.ZEROS,
        round_to_tf32: bool = False,
    ) -> None:
        """Starts a copy between global and shared memory.

        Args:
            src_ref, dst_ref: One in each memory. The shared one has the shape of the slice after its transforms.
            gmem_slice: The part of the global reference to copy. It may reach past the edges. On Blackwell, a
                FragmentedArray of indices in its first place gathers or scatters those rows.
            gmem_transform: Tilings and transposes of the slice, applied in order.
            gmem_peer_id: Refused: it names another GPU.
            barrier: Counts a load's bytes. Stores are awaited with `await_async_copy`.
            swizzle: The shared buffer's swizzle in bytes, which its last dimension must fill.
            arrive: Unless False, a load arrives on `barrier` and announces its bytes, and a store commits its group.
            collective: Cluster dimensions whose blocks all make this same load. They split it and multicast.
            leader_tracked: On Blackwell, has a pair of blocks report to the first block's barrier alone.
            predicate: The threads that issue the copy: by default one in each warpgroup, and with None all.
            reduction_op: Has a store combine with what is there: "add", "min", "smax", "xor" and so on.
            implementation: TMA, or `cp.async` by the whole warpgroup.
            oob_mode: What a load gives past the edges.
            round_to_tf32: Has a TMA load of f32 round to the nearest tf32. The tensor cores alone would truncate.
        """
        if gmem_peer_id is not None:
            _refuse_other_gpus("gmem_peer_id")
        is_load, transforms = _is_load(src_ref, dst_ref), as_transforms(gmem_transform)
        is_tma = AsyncCopyImplementation(implementation) is AsyncCopyImplementation.TMA
        if round_to_tf32 and not (is_tma and is_load and gather.row_indices(gmem_slice) is None):
            raise ValueError("Only a TMA load of a slice can round to tf32. Leave out round_to_tf32.")
        if round_to_tf32 and str(src_ref.type.element_type) != "f32":
            raise TypeError(f"round_to_tf32 takes f32 elements, and got {src_ref.type.element_type}. Leave it out.")
        if not is_tma:
            _refuse_given("cp.async", collective=collective, leader_tracked=leader_tracked, reduction_op=reduction_op)
            if not is_load:
                raise ValueError("cp.async only loads into shared memory. Store with TMA or mgpu.copy_tiled.")
            cp_async.copy_slice(
                src_ref=src_ref,
                dst_ref=dst_ref,
                gmem_slice=gmem_slice,
                gmem_transform=transforms,
                barrier=barrier,
                swizzle=swizzle,
                arrive=arrive,
                predicate=None if isinstance(predicate, _Default) else predicate,
                check_bounds=OOBFillMode(oob_mode) is not OOBFillMode.PROMISE_IN_BOUNDS,
            )
            return
        targets.require("tma", "A TMA copy", "Pass implementation=mgpu.AsyncCopyImplementation.CP_ASYNC.")
        gmem, smem = (src_ref, dst_ref) if is_load else (dst_ref, src_ref)
        promised = OOBFillMode(oob_mode) is OOBFillMode.PROMISE_IN_BOUNDS
        width, issuer = swizzle_bytes(swizzle), _issuer(predicate)
        copy = copies.Copy(gmem, smem, gmem_slice, transforms, width, issuer, promised, round_to_tf32)
        if gather.row_indices(gmem_slice) is not None:
            given = {"collective": collective or None, "leader_tracked": leader_tracked, "reduction_op": reduction_op}
            _refuse_given("A gather or scatter", **given, **({} if is_load else {"barrier": barrier}))
            signal = _check_load_barrier(barrier) if is_load else None
            gather.transfer(copy, signal, arrive is not False, isinstance(predicate, _Default))
        elif is_load:
            _refuse_given("A load into shared memory", reduction_op=reduction_op)
            copies.load(copy, _check_load_barrier(barrier), arrive is not False, collective, leader_tracked)
        else:
            _refuse_given("A store", barrier=barrier, collective=collective or None, leader_tracked=leader_tracked)
            copies.store(copy, arrive is not False, reduction_op)

    def async_copy_im2col(
        self,
        *,
        src_ref: Value,
        dst_ref: Value,
        barrier: BarrierRef,
        window_start_bounds: Sequence[tuple[int, int]],
        start_indices: Sequence[int | Value],
        filter_offsets: Sequence[int | Value],
        window_strides: Sequence[int] | None = None,
        swizzle: int | None = None,
        arrive: bool = True,
        predicate: _Predicate = _Default.ONE_THREAD_PER_WARPGROUP,
    ) -> None:
        """Loads one pixel from each of a run of convolution windows over `(images, *spatial, channels)`.

        Along a spatial dimension with bounds `(low, high)`, windows start at `range(low, size + high, stride)`.
        Row 0 of `dst_ref` comes from the window at `start_indices`, and later rows from the next ones in row-major
        order. Each row holds the pixel `filter_offsets` into its window, or zeros if that is outside the image.
        """
        targets.require("tma", "An im2col copy")
        if not _is_load(src_ref, dst_ref):
            raise ValueError("An im2col copy goes from global to shared memory.")
        im2col.load(
            src_ref,
            dst_ref,
            _check_load_barrier(barrier),
            window_start_bounds,
            start_indices,
            filter_offsets,
            window_strides,
            swizzle_bytes(swizzle),
            arrive,
            _issuer(predicate),
        )

    def async_copy_to_block(
        self,
        *,
        src_ref: Value,
        dst_ref: Value,
        barrier: BarrierRef,
        rank: Value | int,
        predicate: _Predicate = _Default.ONE_THREAD_PER_WARPGROUP,
    ) -> None:
        """Starts copying contiguous shared memory into `dst_ref` in the cluster's block of that rank.

        The bytes count on that block's `barrier`, where that block announces them with `arrive_expect_tx`.
        """
        targets.require("clusters", "A copy between blocks")
        copies.to_peer(src_ref, dst_ref, _check_load_barrier(barrier), rank, _issuer(predicate))

    def async_prefetch(
        self,
        *,
        gmem_ref: Value,
        gmem_slice: Any = (),
        gmem_transform: _Transforms = (),
        gmem_peer_id: object = None,
        swizzle: int | None = None,
        collective: Dimensions | None = None,
        leader_tracked: CopyPartition | None = None,
        predicate: _Predicate = _Default.ONE_THREAD_PER_WARPGROUP,
    ) -> None:
        """Starts bringing into the L2 cache what `async_copy` would load with the same arguments."""
        if gmem_peer_id is not None:
            _refuse_other_gpus("gmem_peer_id")
        targets.require("tma", "A TMA prefetch")
        if ref_type(gmem_ref).memory_space is not None:
            raise ValueError("Only global memory can be prefetched.")
        transforms = as_transforms(gmem_transform)
        copy = copies.Copy(gmem_ref, None, gmem_slice, transforms, swizzle_bytes(swizzle), _issuer(predicate))
        copies.prefetch(copy, collective, leader_tracked)

    def await_async_copy(
        self, allow_groups: int, await_read_only: bool = False, scope: ThreadSubset | None = ThreadSubset.WARPGROUP
    ) -> None:
        """Waits until at most the latest `allow_groups` stores are unfinished. All the threads of `scope` call it.

        With `await_read_only`, a store is finished once its shared buffer may be overwritten. Only the thread that
        issued a store can wait for it, so the threads of `scope` then meet; pass None if a barrier follows anyway.
        """
        targets.require("tma", "Awaiting TMA stores", "Use await_cp_async_copy.")
        copies.await_stores(allow_groups, await_read_only)
        if scope is not None:
            synchronize(scope)

    def await_cp_async_copy(self, allow_groups: int) -> None:
        """Waits until at most the latest `allow_groups` of the warpgroup's `cp.async` copies are unfinished."""
        cp_async.await_cp_async(allow_groups)

    def exit_without_cluster(self) -> None:
        """Lets each block exit without waiting for the rest of its cluster, wherever in the body this is called.

        It is for kernels whose blocks all wait for whatever the others send them, and read nothing of theirs.
        """
        current_trace().cancel_at_exit("cluster")

    def to_remote(self, ref: Value, peer: Value, **_: object) -> NoReturn:
        """Refused: it names another GPU's memory."""
        _refuse_other_gpus("ctx.to_remote")

    def to_remote_multicast(self, ref: Value, on_host: bool = False) -> NoReturn:
        """Refused: it names other GPUs' memory."""
        _refuse_other_gpus("ctx.to_remote_multicast")

    def device_id(self, on_host: bool = False) -> NoReturn:
        """Refused: a kernel sees one GPU."""
        raise NotImplementedError("ctx.device_id needs a kernel that spans GPUs. Pass jax.lax.axis_index as an input.")
