"""Methods that Mosaic GPU's classes have. Importing this module adds them to mgpu's."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mgpu import layouts, tcgen05
from mgpu.ir import types
from mgpu.ir.bindings import Type, Value, ir
from mgpu.lang.array.thread_values import element_indices
from mgpu.lang.memory.refs import memref_load
from mgpu.layouts.tensor_memory import TMEMLayout, natural_layout


def _thread_idxs(self: Any, shape: Sequence[int]) -> Iterator[tuple[Value, ...]]:
    """Yields the coordinates of the first element in each of this thread's registers."""
    layout = self.bind(shape)
    yield from list(element_indices(layout, ir.IndexType.get()))[:: layout.vector_length]


def _registers_element_type(self: Any, t: Type) -> Type:
    """Returns the type of one register of an array with these elements."""
    length = getattr(self, "vector_length", None) or getattr(self, "vec_size", None)
    return t if length is None else ir.VectorType.get((length,), t)


def _from_alloc(
    cls: Any,
    tmem_addr_ref: Value,
    shape: tuple[int, int],
    dtype: Type,
    collective: bool | None = None,
    layout: TMEMLayout | None = None,
) -> Any:
    """Returns the matrix at the address that `tmem_alloc` has left in shared memory."""
    if math.prod(tmem_addr_ref.type.shape) != 1 or tmem_addr_ref.type.element_type != types.as_ir_type(np.int32):
        raise ValueError(f"An address in tensor memory is one int32, and this is {tmem_addr_ref.type}.")
    if layout is None and collective is None:
        raise ValueError("from_alloc needs a `layout`, or `collective` to choose one by.")
    address = memref_load(tmem_addr_ref, (0,) * tmem_addr_ref.type.rank)
    return cls(address, shape, dtype, layout or natural_layout(shape, bool(collective), 1))


_ADDED: dict[Any, dict[str, Any]] = {
    layouts.FragmentedLayout: {"thread_idxs": _thread_idxs, "registers_element_type": _registers_element_type},
    layouts.TiledLayout: {"remove_dimension": lambda self, dim: self.reduce((dim,))},
    tcgen05.TMEMRef: {"from_alloc": classmethod(_from_alloc), "_debug_print": tcgen05.TMEMRef.debug_print},
}
for _class, _methods in _ADDED.items():
    for _name, _method in _methods.items():
        setattr(_class, _name, _method)
