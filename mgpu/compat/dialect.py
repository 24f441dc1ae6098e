"""The builders of Mosaic GPU's dialect for which mgpu's own bodies use methods, or lane-level functions."""

from collections.abc import Sequence
from typing import Any, NoReturn

import mgpu
from mgpu.dialect import CustomPrimitiveOp, DialectBarrierRef, from_fragments, to_fragments
from mgpu.ir import types
from mgpu.ir.bindings import Attribute, Type, Value, gpu, ir, memref
from mgpu.lang.core.scalars import Scalar, index
from mgpu.lang.core.trace import launch_shape
from mgpu.layouts import coalesced_layout


def initialize_barrier(base_pointer: Value, arrival_count: int, num_barriers: int, orders_tensor_core: bool) -> None:
    """Makes mbarriers at an address in shared memory. A warpgroup's `arrive` counts once."""
    words = ir.MemRefType.get((num_barriers,), types.integer(64), memory_space=types.smem())
    mgpu.BarrierRef.initialize(mgpu.ptr_as_memref(base_pointer, words), arrival_count)


def arrive(barrier: Value, orders_tensor_core: bool) -> None:
    """Arrives once for the warpgroup."""
    DialectBarrierRef.from_barrier_memref(barrier).arrive(orders_tensor_core=orders_tensor_core)


def wait(barrier: Value, parity: Value) -> None:
    """Waits until the phase of that parity has completed."""
    DialectBarrierRef.from_barrier_memref(barrier).wait_parity(parity)


def assume_multiple(value: Value, multiple: int) -> Scalar:
    """Returns a multiple of `multiple` in a form from which the compiler can tell that it is one."""
    return Scalar(value) // multiple * multiple


def async_store_smem(
    value_to_store: Value,
    destination: Value,
    barrier: Value,
    cluster_dim: Any,
    cluster_idx: Value,
    *,
    atomic_type: Any = None,
    optimized: bool | None = None,
) -> None:
    """Stores a tile to another block's shared memory, and counts its bytes on that block's barrier."""
    tile = value_to_store.type
    array = to_fragments(value_to_store, coalesced_layout(tile.shape, types.stored_bits(tile.element_type)))
    signal, atomic = (
        DialectBarrierRef.from_barrier_memref(barrier).barrier_ref,
        atomic_type and str(atomic_type).lower(),
    )
    dim = gpu.Dimension(int(cluster_dim))
    array.store_tiled_async(destination, signal, dim, cluster_idx, None, optimized=False, tiling_rank=0, atomic=atomic)


def custom_primitive(
    result: Sequence[Type],
    operands_: Sequence[Value],
    in_layouts: Sequence[Any],
    in_transforms: Sequence[Attribute],
    out_layouts: Sequence[Any],
) -> Any:
    """Builds a `CustomPrimitiveOp`, and as MLIR's builders do, returns its results if it has any."""
    op = CustomPrimitiveOp(result, operands_, in_layouts, in_transforms, out_layouts)
    return op.results if len(result) > 1 else op.result if result else op


def get_cluster_ref(source: Value, *, x: Value | None = None, y: Value | None = None, z: Value | None = None) -> Value:
    """Returns the same shared memory in another block of the cluster. A coordinate left out is this block's own."""
    given = {dim: at for dim, at in zip(gpu.Dimension, (x, y, z), strict=False) if at is not None}
    rank = sum(Scalar(at) * stride for at, stride in zip(given.values(), _strides(given), strict=True))
    return mgpu.get_cluster_ref(source, tuple(given), rank) if given else source


def _strides(dims: dict[Any, Value]) -> list[int]:
    """Among several dimensions of a cluster, the first is the slowest."""
    sizes, strides = [launch_shape().cluster[int(dim)] for dim in dims], [1]
    for size in sizes[:0:-1]:
        strides.insert(0, strides[0] * size)
    return strides[: len(sizes)]


def mma(accumulator: Value, a: Value, b: Value) -> Value:
    """Returns `accumulator + a @ b`, by mma.sync."""
    layouts = mgpu.MMALayouts(a.type.element_type)
    operands = to_fragments(accumulator, layouts.acc), to_fragments(a, layouts.lhs), to_fragments(b, layouts.rhs)
    return from_fragments(mgpu.mma(*operands))


def reinterpret_cast(result: Type, source: Value) -> Value:
    """Returns the same elements with the shape and the strides of another memref type."""
    return mgpu.memref_reinterpret(source, result.shape, result.get_strides_and_offset()[0])


def slice_smem(result: Type, offset: int, *, alias_id: int | None = None) -> Value:
    """Returns the array of that type that starts `offset` bytes into the block's shared memory."""
    whole = ir.MemRefType.get((ir.ShapedType.get_dynamic_size(),), types.integer(8), memory_space=types.smem())
    view: Value = memref.view(result, gpu.dynamic_shared_memory(whole), index(offset), [])
    return view


def print_layout(format: str, value: Value) -> NoReturn:
    """Refused: layouts are inferred after the body has been traced."""
    raise NotImplementedError("mgpu has no print_layout. `mgpu.explain(kernel)` gives every tile's layout, and why.")


def warp_map(operands: Sequence[Value]) -> NoReturn:
    """Refused: mgpu's tile-level ops are always a whole warpgroup's."""
    raise NotImplementedError("mgpu has no warp_map. Write lane-level code under `mgpu.when(mgpu.warp_idx() == n)`.")


def multimem_load_reduce(source: Value, reduction_type: Any) -> NoReturn:
    """Refused, like all access to other GPUs."""
    raise NotImplementedError("mgpu runs a kernel on one GPU, and so has no multimem. Reduce with jax.lax.psum.")
