"""The tensor maps that a Mosaic GPU module's host code would make, found by running that code on symbols."""

import collections
import contextlib
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mgpu.ir import types
from mgpu.ir.bindings import Operation, Value, ir
from mgpu.ir.program import Im2col, TensorMapSpec
from mgpu.ir.values import DYNAMIC_INDEX

# By Mosaic GPU's code for it: the tensor map's type, and the bits of one of the array's own elements.
_TENSOR_TYPES = (
    *(("uint8", 4), ("uint8", 8), ("uint16", 16), ("uint32", 32), ("uint64", 64), ("float16", 16), ("float32", 32)),
    *(("bfloat16", 16), ("uint8", 2), ("int32", 32), ("int64", 64)),
)
_UNCHANGED = (
    *("arith.index_cast", "arith.index_castui", "arith.extsi", "arith.extui", "llvm.inttoptr", "llvm.ptrtoint"),
    *("memref.subview", "memref.expand_shape", "memref.collapse_shape", "memref.transpose", "memref.cast"),
    *("memref.reinterpret_cast", "memref.extract_aligned_pointer_as_index", "llvm.addrspacecast"),
)
_ARITHMETIC = {
    **dict.fromkeys(("arith.addi", "llvm.add"), operator.add),
    **dict.fromkeys(("arith.muli", "llvm.mul"), operator.mul),
    **dict.fromkeys(("arith.divui", "llvm.udiv"), operator.floordiv),
}


def argument_number(op: Operation) -> int | None:
    """Returns which of XLA's buffers an op makes into the kernel's argument, counting operands and then results."""
    if "mosaic_gpu.original_kernel_arg" not in op.attributes:
        return None
    return int(op.attributes["mosaic_gpu.from_kernel_arg_idx"].value)


@dataclasses.dataclass(frozen=True)
class _Address:
    """Some bytes past the start of a buffer, given by its number, or of the host's array that an op allocates."""

    array: int | Operation
    offset: int = 0

    def __add__(self, count: int) -> "_Address":
        return _Address(self.array, self.offset + count)

    __radd__ = __add__


def _size_bytes(element: Any) -> int:
    return max(8, types.bitwidth(element)) // 8


class Host:
    """Runs the ops before a launch. `tensor_maps` has each map by its byte offset, with XLA's number for its buffer."""

    def __init__(self, ops: Sequence[Operation]) -> None:
        self.tensor_maps: dict[int, TensorMapSpec] = {}
        self._values: dict[Value, Any] = {}
        self._arrays: dict[int | Operation, dict[int, int]] = collections.defaultdict(dict)
        for op in ops:
            if op.name == "func.call":
                self._call(op.attributes["callee"].value, *map(self.value, op.operands))
            elif (number := argument_number(op)) is not None:
                self._values[op.result] = _Address(number)
            elif all(x in self._values for x in op.operands):
                with contextlib.suppress(KeyError):  # Most likely nothing needs it. If something does, `value` says so.
                    self._values.update(zip(op.results, self._run(op, *map(self.value, op.operands)), strict=True))

    def value(self, value: Value) -> Any:
        """Returns the number or the address that the host computes."""
        if value not in self._values:
            raise NotImplementedError(
                f"mgpu cannot work out what `{value.owner.name}` gives on the host, before this kernel's launch."
            )
        return self._values[value]

    def _run(self, op: Operation, *operands: Any) -> Sequence[Any]:
        if op.name in _UNCHANGED:  # A view is known by its array's address. Its type has the rest.
            return operands[:1]
        if op.name in _ARITHMETIC:
            return [_ARITHMETIC[op.name](*operands)]
        rules: Mapping[str, Callable[[], Sequence[Any]]] = {
            "arith.constant": lambda: [getattr(op.attributes["value"], "value", None)],
            "llvm.mlir.constant": lambda: [getattr(op.attributes["value"], "value", None)],
            "llvm.alloca": lambda: [_Address(op)],
            "memref.alloca": lambda: [_Address(op)],
            "llvm.getelementptr": lambda: [self._element(op, *operands)],
            "llvm.store": lambda: self._store(*operands),
            "memref.store": lambda: self._store(operands[0], operands[1] + operands[2]),
            "memref.extract_strided_metadata": lambda: _metadata(op.operands[0], operands[0]),
            "builtin.unrealized_conversion_cast": lambda: [_descriptor(op.operands[0], operands[0])],
            "llvm.extractvalue": lambda: [operands[0][op.attributes["position"][0]]],
        }
        return rules[op.name]()

    @staticmethod
    def _element(op: Operation, base: _Address, *dynamic: int) -> _Address:
        (index,) = op.attributes["rawConstantIndices"]
        return base + (dynamic[0] if index == DYNAMIC_INDEX else index) * _size_bytes(op.attributes["elem_type"].value)

    def _store(self, number: int, address: _Address) -> tuple[()]:
        self._arrays[address.array][address.offset] = number
        return ()

    def _fastest_first(self, array: _Address) -> list[int]:
        return [number for _, number in sorted(self._arrays[array.array].items(), reverse=True)]

    def _call(self, name: str, *arguments: Any) -> None:
        if name not in ("mosaic_gpu_init_tma_desc", "mosaic_gpu_init_tma_im2col_desc"):
            raise NotImplementedError(f"mgpu cannot stand in for `{name}`, which this kernel calls on the host.")
        place, base, code, rank, sizes, strides, swizzle, *window = arguments
        (data_type, bits), dims = _TENSOR_TYPES[code], self._fastest_first(sizes)
        packing = max(1, 8 // bits)  # Narrow elements are copied as bytes.
        box, steps, im2col = self._fastest_first(window[0]), [1] * rank, None
        if len(window) > 1:
            lower, upper, channels, pixels, spatial_steps = window
            corners = (tuple(self._fastest_first(corner)) for corner in (lower, upper))
            box, steps = [], [1, *self._fastest_first(spatial_steps), 1]
            im2col = Im2col(next(corners), next(corners), channels // packing, pixels)
        self.tensor_maps[place.offset] = TensorMapSpec(
            base.array,
            base.offset,
            data_type,
            (dims[0] // packing, *dims[1:]),
            tuple(stride * bits // 8 for stride in self._fastest_first(strides)[1:]),
            (*(first // packing for first in box[:1]), *box[1:]),
            tuple(steps),
            0 if swizzle == 16 else swizzle,
            l2_promotion_bytes=0,
            im2col=im2col,
        )


def _metadata(ref: Value, address: _Address) -> list[Any]:
    strides, offset = ref.type.get_strides_and_offset()
    return [address, offset, *ref.type.shape, *strides]


def _descriptor(ref: Value, address: _Address) -> Any:
    """Returns the first fields of MLIR's descriptor of a reference: two pointers and an offset."""
    return [address, *_metadata(ref, address)] if isinstance(ref.type, ir.MemRefType) else address
