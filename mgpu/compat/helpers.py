"""Small helpers that Mosaic GPU's modules offer, and that mgpu itself has no use for."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax

from mgpu.ir import instructions as lane
from mgpu.ir import targets, types
from mgpu.ir.bindings import Type, Value
from mgpu.ir.program import TENSOR_MAP_BYTES
from mgpu.ir.values import DYNAMIC_INDEX, vector_elements, vector_of
from mgpu.lang.core.scalars import wrap
from mgpu.lang.memory.addresses import ref_strides, ref_type
from mgpu.lang.sync.barriers import Barrier

MBARRIER_BYTES = 8
TMA_DESCRIPTOR_BYTES, TMA_DESCRIPTOR_ALIGNMENT = TENSOR_MAP_BYTES, 64
DYNAMIC, DYNAMIC32 = -(1 << 63), DYNAMIC_INDEX
# These are defined elsewhere, so `modules.py` would not find them by itself.
ALIASES = {
    "ShapeDtypeStruct": jax.ShapeDtypeStruct,
    "TMAReductionOp": Literal["add", "min", "max", "inc", "dec", "and", "or", "xor", "umin", "umax", "smin", "smax"],
}


class TMABarrier(Barrier):
    """Scratch for mbarriers whose phases each take one arrival, as that of a TMA load."""

    def __init__(self, num_barriers: int = 1) -> None:
        super().__init__(1, num_barriers)


class Arch(NamedTuple):
    """A compute capability."""

    major: int
    minor: int


def get_arch() -> Arch:
    """Returns the compute capability that the kernel is being traced for."""
    return Arch(*targets.traced_target().capability)


def is_nvshmem_available() -> bool:
    """Returns False: mgpu runs a kernel on one GPU."""
    return False


def elements_to_bytes(offset: Value, element_bitwidth: int) -> Any:
    """Returns the bytes that a number of elements take."""
    return wrap(offset) * element_bitwidth // 8


def is_cluster_smem_ref(ref: Value | Type) -> bool:
    """Returns whether a reference, or a memref type, may be in another block's shared memory."""
    return (space := ref_type(ref).memory_space) is not None and bool(space == types.smem_cluster())


def is_memref_transposed(ref: Value | Type) -> bool:
    """Returns whether a reference's strides fail to decrease from its first dimension to its last."""
    strides = [stride for stride, size in zip(ref_strides(ref), ref_type(ref).shape, strict=True) if size > 1]
    return strides != sorted(strides, reverse=True)


def fence_release_sys() -> None:
    """Orders the thread's earlier memory accesses before its later writes, as the host and other GPUs see them."""
    lane.RELEASE_FENCE(scope="sys", orders="all")


def vector_slice(v: Value, s: slice) -> Value:
    """Returns part of a one-dimensional vector."""
    return vector_of(vector_elements(v)[s])


def vector_concat(vectors: Sequence[Value]) -> Value:
    """Joins one-dimensional vectors."""
    return vector_of([element for v in vectors for element in vector_elements(v)])


def dyn_dot(x: Sequence[Any], y: Sequence[Any]) -> Any:
    """Returns the sum of the products of two equally long lists of scalars."""
    return sum(wrap(a) * wrap(b) for a, b in zip(x, y, strict=True))


def enumerate_negative(elems: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Numbers entries by their negative indices."""
    return enumerate(elems, -len(elems))
