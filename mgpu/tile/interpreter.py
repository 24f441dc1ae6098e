"""Running plain JAX inside a kernel: its jaxpr becomes operations on tiles, arrays or scalars.

A value is broadcast only when something needs all of its elements. Until then it keeps sizes of 1 where the jaxpr's
array repeats it, or is a Scalar.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mgpu.dialect.tile_ops import broadcasted_iota
from mgpu.dialect.tile_value import Tile, splat
from mgpu.ir import errors, locations, types
from mgpu.ir.bindings import Value, ir
from mgpu.ir.locations import SourceLine, is_user_file
from mgpu.lang.array import FragmentedArray
from mgpu.lang.core.scalars import Scalar, c, i32, wrap
from mgpu.layouts import FragmentedLayout, Layout
from mgpu.layouts.radix import Axis, Digit, Shape
from mgpu.tile import primitives
from mgpu.tile.primitives import Operand

# The parameter that holds the jaxpr, for each kind of call.
CALLS = {"jit": "jaxpr", "pjit": "jaxpr"} | dict.fromkeys(
    ("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"
)
_REDUCTIONS = {"reduce_sum": "add"} | {f"reduce_{op}": op for op in ("prod", "max", "min", "and", "or", "xor")}
_VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice")
_IDENTITIES = ("copy", "stop_gradient", "name")


def apply(fn: Callable[..., Any], *args: object) -> Any:
    """Returns `fn(*args)`, for a function in plain JAX and arguments that are Tiles, FragmentedArrays or Scalars.

    Arguments and results may be pytrees. Whatever else is among the arguments reaches `fn` as it is. The function
    may use pointwise operations, broadcasts, reshapes, transposes, static slices, iotas and reductions.
    """
    leaves, tree = jax.tree.flatten(args, is_leaf=lambda x: isinstance(x, FragmentedArray))
    given = {i: _operand(x) for i, x in enumerate(leaves) if isinstance(x, (Value, FragmentedArray))}
    operands = list(given.values())
    if any(isinstance(x, Tile) for x in operands) and any(isinstance(x, FragmentedArray) for x in operands):
        raise TypeError("apply takes tiles or FragmentedArrays, not both. Convert with mgpu.dialect.from_fragments.")

    def traced(*arrays: jax.Array) -> object:
        filled = dict(enumerate(leaves)) | dict(zip(given, arrays, strict=True))
        return fn(*jax.tree.unflatten(tree, filled.values()))

    # Without 64-bit types, JAX would narrow such an operand and say nothing.
    with jax.enable_x64(True) if any(x.dtype.itemsize == 8 for x in operands) else contextlib.nullcontext():
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        closed, out = jax.make_jaxpr(traced, return_shape=True)(*shapes)
    interpreter = Interpreter([x for x in operands if isinstance(x, FragmentedArray)])
    results = zip(interpreter.run(closed, operands), closed.out_avals, strict=True)
    return jax.tree.unflatten(jax.tree.structure(out), [interpreter.whole(x, aval.shape) for x, aval in results])


def line_of(eqn: core.JaxprEqn) -> SourceLine | None:
    """Returns the user's line that made an equation."""
    if not eqn.source_info.traceback:
        return None
    frames = eqn.source_info.traceback.frames
    return next((SourceLine(f.file_name, f.line_num) for f in frames if is_user_file(f.file_name)), None)


def line_inside(closed: core.ClosedJaxpr, line: SourceLine | None) -> SourceLine | None:
    """Returns the line to blame for all of a call. JAX traces its own functions once, so their lines are stale."""
    return None if is_user_file(closed.jaxpr.debug_info.func_filename or __file__) else line


@contextlib.contextmanager
def at_line(line: SourceLine | None) -> Iterator[None]:
    """Gives ops and errors the line of JAX that they came from."""
    if line is None:
        yield
        return
    try:
        with locations.explicit_locations(), ir.Location.file(line.file, line.line, 0):
            yield
    except errors.USER_ERRORS as error:
        errors.locate(error, line)
        raise


def _operand(value: Value | FragmentedArray) -> Operand:
    if isinstance(value, FragmentedArray):
        return value
    if isinstance(value.type, ir.VectorType):
        return Tile(value)
    if not isinstance(scalar := wrap(value), Scalar):
        raise TypeError(f"apply takes tiles, arrays and scalars, not {value!r}. Load a reference with `ref[...]`.")
    # A static loop's counter has MLIR's index type, which JAX lacks.
    return i32(scalar) if isinstance(scalar.type, ir.IndexType) else scalar


def _constant(value: object, aval: jax.core.AbstractValue) -> Scalar:
    if isinstance(aval, jax.core.ShapedArray) and not isinstance(value, jax.core.Tracer):
        elements = np.asarray(value).astype(aval.dtype).ravel()
        if elements.size and elements.tobytes() == elements[:1].tobytes() * elements.size:
            return c(elements[0].item(), aval.dtype)
    raise TypeError(
        f"The function uses an array of type {jax.typeof(value).str_short()} from outside the kernel. Make it an "
        "input of the kernel, load it, and pass it to apply. jnp.arange and arrays of one number need no input."
    )


class Interpreter:
    """Makes FragmentedArrays if it was given some, in their layouts, and otherwise tiles."""

    def __init__(self, arrays: Sequence[FragmentedArray]) -> None:
        self._makes_arrays = bool(arrays)
        self._layouts: dict[Shape, FragmentedLayout] = {
            x.shape: x.layout for x in reversed(arrays) if not x.digits.is_uniform
        }

    def run(
        self, closed: core.ClosedJaxpr, operands: Sequence[Operand], line: SourceLine | None = None
    ) -> list[Operand]:
        """Returns a jaxpr's results. `line`, if given, is blamed for all that it does."""
        jaxpr = closed.jaxpr
        known = {var: _constant(x, var.aval) for var, x in zip(jaxpr.constvars, closed.consts, strict=True)}
        return self.run_equations(jaxpr, {**known, **dict(zip(jaxpr.invars, operands, strict=True))}, line)

    def run_equations(
        self, jaxpr: core.Jaxpr, values: dict[core.Var, Operand], line: SourceLine | None = None
    ) -> list[Operand]:
        """Returns a jaxpr's results, given the values of its constants and arguments."""

        def read(atom: core.Var | core.Literal) -> Operand:
            return _constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            with at_line(blamed := line or line_of(eqn)):
                results = self.results(eqn, [read(atom) for atom in eqn.invars], blamed)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def results(self, eqn: Any, operands: list[Operand], line: SourceLine | None) -> list[Operand]:
        """Returns the results of one equation, which `line` is blamed for."""
        if eqn.primitive.name not in CALLS:
            return [self._equation(eqn, operands)]
        inner = eqn.params[CALLS[eqn.primitive.name]]
        return self.run(inner, operands, line_inside(inner, line))

    def refused(self, primitive: str, reason: str | None = None) -> NotImplementedError:
        """Returns the error for an equation that cannot run."""
        reason = reason or "it is not a pointwise operation, a view or a reduction that mgpu knows"
        return NotImplementedError(
            f"mgpu.tile.apply cannot run JAX's `{primitive}`: {reason}. Compute it outside the function and pass it in."
        )

    def whole(self, x: Operand, shape: Shape) -> Operand:
        """Returns a value with all the elements that it stands for."""
        if x.shape == shape:
            return x
        layout = self._layouts.get(shape)
        if isinstance(x, Scalar):
            return FragmentedArray.splat(x, shape, layout) if self._makes_arrays else splat(x, shape)
        if isinstance(x, FragmentedArray) and layout is not None:
            return x.broadcast_in_dim(shape, range(len(shape) - x.ndim, len(shape)), layout)
        return x.broadcast(shape)

    def _equation(self, eqn: Any, operands: list[Operand]) -> Operand:
        name, params = eqn.primitive.name, eqn.params
        if name in _IDENTITIES:
            return operands[0]
        if name == "iota":
            return self._iota(params["shape"], params["dimension"]).astype(params["dtype"])
        if name in _VIEWS:
            return self._view(name, params, operands[0], eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape)
        if name in _REDUCTIONS:
            x = self.whole(operands[0], eqn.invars[0].aval.shape)
            axes = tuple(sorted(params["axes"]))
            return x if isinstance(x, Scalar) else x._reduce_axes(_REDUCTIONS[name], axes, False, None)
        if name not in primitives.POINTWISE:
            raise self.refused(name)
        result = eqn.outvars[0].aval
        if reason := primitives.refusal(name, params, [x.dtype for x in operands], result.dtype):
            raise self.refused(name, reason)
        shapes = [x.shape for x in operands]
        if self._makes_arrays and np.broadcast_shapes(*shapes) not in shapes:
            # Arrays broadcast into the layout of the largest operand, and here none has every dimension.
            operands = [self.whole(x, result.shape) for x in operands]
        return primitives.emit(name, params, operands, result.dtype)

    def _iota(self, shape: Shape, dimension: int) -> Operand:
        if self._makes_arrays:
            return FragmentedArray.broadcasted_iota(np.int32, shape, dimension, self._layout_for_iota(shape))
        return broadcasted_iota(ir.VectorType.get(shape, types.integer(32)), dimension)

    def _layout_for_iota(self, shape: Shape) -> FragmentedLayout | None:
        """A vector may go on to be the rows or the columns of any array, so every thread computes all of it."""
        if shape in self._layouts or len(shape) > 1 or not self._layouts:
            return self._layouts.get(shape)
        model_shape, model = next(iter(self._layouts.items()))
        threads, size = model.bind(model_shape).threads, math.prod(shape)
        return Layout(shape, (Digit(size, Axis.REGISTER, 1), Digit(len(threads), Axis.THREAD, 0)), threads=threads)

    def _view(self, name: str, params: dict[str, Any], x: Operand, old: Shape, new: Shape) -> Operand:
        if isinstance(x, Scalar) or not x.shape:
            return x
        if name == "transpose":
            return x.transpose(params["permutation"])
        if name == "broadcast_in_dim":
            dims = params["broadcast_dimensions"]
            placed = dict(zip(dims, x.shape, strict=True))
            return x.transpose(np.argsort(dims).tolist()).reshape([placed.get(dim, 1) for dim in range(len(new))])
        full: Any = self.whole(x, old)
        if name == "slice":
            if any(stride != 1 for stride in params["strides"] or ()):
                raise self.refused(name, "it has a step")
            return full[tuple(map(slice, params["start_indices"], params["limit_indices"]))]
        is_permuted = name == "reshape" and params["dimensions"] is not None
        return (full.transpose(params["dimensions"]) if is_permuted else full).reshape(new)
