"""Operations that only move elements. Each is described by where its result's dimensions lie in its operand."""

import dataclasses
from collections.abc import Callable

from mgpu.fusion.graph import Node, Value
from mgpu.fusion.placements import Buffer, Domain, Offset, Placement

_UNCHANGED = ("read", "write", "copy", "copy_p", "stop_gradient", "name")


@dataclasses.dataclass(frozen=True)
class View:
    """For each dimension of the operand: the result's dimension that runs along it, if any, and where that starts."""

    source: Value
    result: Value
    dims: tuple[int | None, ...]
    starts: tuple[Offset, ...]

    def pull(self, placement: Placement) -> Placement:
        """Returns the operand's placement, given the result's."""
        axes = tuple(None if dim is None else placement.axes[dim] for dim in self.dims)
        pairs = zip(self.dims, self.starts, strict=True)
        starts = tuple(start if dim is None else start + placement.starts[dim] for dim, start in pairs)
        return Placement(axes, starts, placement.domain)

    def push(self, placement: Placement) -> Placement | None:
        """Returns the result's placement, given that of all of the operand, or None if it repeats elements."""
        shape = self.result.shape
        if any(size > 1 and dim not in self.dims for dim, size in enumerate(shape)):
            return None
        origins, sizes = list(placement.domain.origins), list(placement.domain.sizes)
        axes: list[int | None] = [None] * len(shape)
        for axis, dim, start in zip(placement.axes, self.dims, self.starts, strict=True):
            if axis is not None:
                origins[axis], sizes[axis] = origins[axis] + start, 1 if dim is None else shape[dim]
            if dim is not None:
                axes[dim] = axis
        return Placement(tuple(axes), (Offset(),) * len(shape), Domain(tuple(origins), tuple(sizes)))


def offsets(
    starts: list[Value], sizes: tuple[int, ...], shape: tuple[int, ...], buffer_of: Callable[[Value], Buffer]
) -> tuple[Offset, ...]:
    """Returns where a dynamic slice starts. As in JAX, it is moved to lie inside the array."""
    return tuple(
        Offset(0, ((buffer_of(start), most),))
        if most and start.constant is None
        else Offset(min(max(int(start.constant or 0), 0), most))
        for start, most in zip(starts, (whole - size for whole, size in zip(shape, sizes, strict=True)), strict=True)
    )


def view_of(node: Node, buffer_of: Callable[[Value], Buffer]) -> View | None:
    """Returns a node as a view, or None if it is not one."""
    if not node.operands or len(node.results) != 1:
        return None
    name, params, source, (result,) = node.name, node.params, node.operands[0], node.results
    dims: list[int | None] = list(range(len(source.shape)))
    starts = (Offset(),) * len(dims)
    if name == "transpose":
        dims = [list(params["permutation"]).index(dim) for dim in range(len(dims))]
    elif name == "broadcast_in_dim":
        pairs = zip(params["broadcast_dimensions"], source.shape, strict=True)
        dims = [int(dim) if size == result.shape[dim] else None for dim, size in pairs]
    elif name in ("reshape", "squeeze") and (name == "squeeze" or params["dimensions"] is None):
        if [size for size in source.shape if size != 1] != [size for size in result.shape if size != 1]:
            return None
        longer = (dim for dim, size in enumerate(result.shape) if size != 1)
        dims = [None if size == 1 else next(longer) for size in source.shape]
    elif name == "slice" and all(stride == 1 for stride in params["strides"] or ()):
        starts = tuple(Offset(int(start)) for start in params["start_indices"])
    elif name == "dynamic_slice":
        starts = offsets(node.operands[1:], result.shape, source.shape, buffer_of)
    elif name not in _UNCHANGED and not (name == "convert_element_type" and source.dtype == result.dtype):
        return None
    return View(source, result, tuple(dims), starts)
