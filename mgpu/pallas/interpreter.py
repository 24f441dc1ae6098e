"""Running a portable kernel's jaxpr in the tile language: references, control flow and products."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mgpu import tile
from mgpu.dialect import tile_ops
from mgpu.dialect.tile_value import Tile
from mgpu.ir import types
from mgpu.ir.locations import SourceLine
from mgpu.ir.values import constant_value
from mgpu.lang.core import arithmetic, control
from mgpu.lang.core.scalars import Scalar, c, select
from mgpu.lang.tensor_cores.gemm.choice import ACCUMULATORS, FP8
from mgpu.pallas import jaxprs
from mgpu.pallas.views import Held, Recorder, Reference, is_zero, whole
from mgpu.tile import primitives
from mgpu.tile.interpreter import Interpreter

# The name of the jitted function that stands for an atomic where JAX has none, before its operation.
ATOMIC_PREFIX = "mgpu_atomic_"
_SCANS = {"cumsum": "add", "cumprod": "prod", "cummax": "max", "cummin": "min"}


class KernelInterpreter(Interpreter):
    """Runs one point of the grid. `record` is told of each access of an array, and its atomic operation if any.

    A method named `_on_` and a primitive gets the equation and its operands, and returns its results.
    """

    def __init__(
        self, program_ids: Sequence[Scalar], grid: Sequence[int], names: Sequence[object], record: Recorder
    ) -> None:
        super().__init__(())
        self._program_ids, self._grid, self._names, self._record = program_ids, grid, names, record
        self._uses: dict[core.Var, int] = {}
        # For a product that has one use: how to compute it again, onto something.
        self._summands: dict[core.Var, tuple[bool, Callable[[Any], Any]]] = {}
        self._atomic: tuple[str, Any] | None = None

    def run(self, closed: Any, operands: Sequence[Any], line: SourceLine | None = None) -> list[Any]:
        jaxpr = jaxprs.opened(closed)
        atoms = (*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars))
        self._uses |= collections.Counter(x for x in atoms if not isinstance(x, core.Literal))
        return super().run(closed if hasattr(closed, "consts") else core.ClosedJaxpr(closed, ()), operands, line)

    def results(self, eqn: Any, operands: list[Any], line: SourceLine | None) -> list[Any]:
        name = eqn.primitive.name
        if name in ("jit", "pjit") and eqn.params["name"].startswith(ATOMIC_PREFIX):
            return self._emulated_atomic(eqn, operands, line)
        if any(0 in x.aval.shape for x in eqn.outvars if isinstance(x.aval, jax.core.ShapedArray)):
            raise self.refused(name, "its result is empty, and a tile has at least one element")
        rule = getattr(self, f"_on_{'scan_along' if name in _SCANS else name.removesuffix('_p')}", None)
        found = rule(eqn, *operands) if rule else super().results(eqn, operands, line)
        return found if isinstance(found, list) else [found]

    def refused(self, primitive: str, reason: str | None = None) -> NotImplementedError:
        return NotImplementedError(
            f"mgpu cannot compile `{primitive}` in a portable Pallas kernel{f': {reason}' if reason else ''}. Compute "
            "it outside the kernel, or from the operations that docs/pallas.md lists."
        )

    def _whole_operands(self, eqn: Any, operands: Sequence[Any]) -> list[Any]:
        return [whole(x, atom.aval.shape) for x, atom in zip(operands, eqn.invars, strict=True)]

    # The grid, and hints

    def _on_program_id(self, eqn: Any) -> Scalar:
        return self._program_ids[eqn.params["axis"]]

    def _on_axis_index(self, eqn: Any) -> Scalar:
        if (name := eqn.params["axis_name"]) not in self._names:
            raise self.refused("axis_index", f"{name!r} does not name an axis of the kernel's grid")
        return self._program_ids[self._names.index(name)]

    def _on_num_programs(self, eqn: Any) -> Scalar:
        return c(self._grid[eqn.params["axis"]], np.int32)

    def _on_multiple_of(self, eqn: Any, x: Any) -> Any:
        return x

    _on_max_contiguous = _on_pvary = _on_multiple_of

    def _on_debug_barrier(self, eqn: Any) -> list[Any]:
        return []  # A block's loads and stores already take effect in order.

    def _on_debug_print(self, eqn: Any, *values: Any) -> list[Any]:
        text = eqn.params["fmt"] + ("" if eqn.params["has_placeholders"] else " {}" * len(values))
        tile.debug_print(text, *self._whole_operands(eqn, values))
        return []

    # References

    def _load(self, ref: Reference, transforms: Sequence[Any], mask: Any = None, fill: Any = None) -> Any:
        if isinstance(ref, Held):
            return ref.value
        self._record(view := ref.transformed(transforms), None)
        return view.load(mask, fill)

    def _store(
        self, ref: Reference, transforms: Sequence[Any], value: Any, mask: Any, atomic: str | None = None
    ) -> None:
        if isinstance(ref, Held):
            ref.value = value
        else:
            self._record(view := ref.transformed(transforms), atomic)
            view.store(value, mask, atomic)

    def _swap(self, eqn: Any, ref: Reference, transforms: Sequence[Any], value: Any, mask: Any) -> Any:
        old = self._load(ref, transforms, mask, value if mask is not None else None) if self._is_used(eqn) else value
        self._store(ref, transforms, value, mask)
        return old

    def _is_used(self, eqn: Any) -> bool:
        return any(x in self._uses for x in eqn.outvars)

    def _on_get(self, eqn: Any, ref: Reference, *indices: Any) -> Any:
        return self._load(ref, eqn.params["tree"].unflatten(indices))

    def _on_swap(self, eqn: Any, ref: Reference, value: Any, *indices: Any) -> Any:
        return self._swap(eqn, ref, eqn.params["tree"].unflatten(indices), value, None)

    def _on_addupdate(self, eqn: Any, ref: Reference, value: Any, *indices: Any) -> list[Any]:
        transforms = eqn.params["tree"].unflatten(indices)
        self._store(ref, transforms, self._load(ref, transforms) + value, None)
        return []

    def _on_masked_load(self, eqn: Any, *operands: Any) -> Any:
        ref, transforms, mask, fill = eqn.params["args_tree"].unflatten(operands)
        if eqn.params["is_volatile"]:
            raise self.refused("load", "it is volatile, and blocks of a tile kernel do not wait for each other")
        if self._atomic is not None:
            return self._atomic[1]
        return self._load(ref, transforms, mask, None if fill is None else _converted(fill, eqn.outvars[0].aval.dtype))

    def _on_masked_swap(self, eqn: Any, *operands: Any) -> Any:
        ref, transforms, value, mask = eqn.params["args_tree"].unflatten(operands)
        if self._atomic is None:
            return self._swap(eqn, ref, transforms, value, mask)
        self._store(ref, transforms, self._atomic[1], mask, self._atomic[0])
        return value

    def _check_atomic(self, eqn: Any, operation: str) -> None:
        if self._is_used(eqn) or operation == "xchg":
            raise self.refused(f"atomic_{operation}", "a tile's atomics do not return the old value")

    def _on_atomic_rmw(self, eqn: Any, *operands: Any) -> Any:
        ref, transforms, value, mask = eqn.params["args_tree"].unflatten(operands)
        self._check_atomic(eqn, operation := eqn.params["atomic_type"].value)
        self._store(ref, transforms, value, mask, operation)
        return value

    def _emulated_atomic(self, eqn: Any, operands: list[Any], line: SourceLine | None) -> list[Any]:
        """Such a function loads, combines with its last operand, and stores. Here only its store's indices count."""
        self._check_atomic(eqn, operation := eqn.params["name"].removeprefix(ATOMIC_PREFIX))
        self._atomic = operation, operands[-1]
        results = self.run(eqn.params["jaxpr"], operands, line)
        self._atomic = None
        return results

    def _on_run_scoped(self, eqn: Any, *constants: Any) -> list[Any]:
        jaxpr = eqn.params["jaxpr"]
        if not all(jaxprs.is_used_whole(jaxpr, ref) for ref in jaxpr.invars):
            raise self.refused("run_scoped", "one of its Refs is indexed. Use `scratch_shapes` for that")
        refs: list[Any] = [Held(c(0, ref.aval.dtype), ref.aval.shape) for ref in jaxpr.invars]
        return self.run_equations(jaxpr, dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *refs), strict=True)))

    # Control flow. A reference in registers goes through a loop or a branch as one more carry.

    def _threading(
        self, operands: Sequence[Any], avals: Sequence[Any]
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Returns functions that turn values of these types into carries, and back."""
        held = list(dict.fromkeys(x for x in operands if isinstance(x, Held)))

        def pack(values: Sequence[Any]) -> tuple[Any, ...]:
            own = (whole(x, aval.shape) for x, aval in zip(values, avals, strict=True))
            return (*own, *(whole(ref.value, ref.shape) for ref in held))

        def unpack(carries: Sequence[Any]) -> list[Any]:
            for ref, value in zip(held, carries[len(avals) :], strict=True):
                ref.value = value
            return list(carries[: len(avals)])

        return pack, unpack

    def _on_cond(self, eqn: Any, index: Scalar, *operands: Any) -> list[Any]:
        pack, unpack = self._threading(operands, [x.aval for x in eqn.outvars])
        branches, before = eqn.params["branches"], {x: x.value for x in operands if isinstance(x, Held)}

        def branch(number: int) -> Any:
            for ref, value in before.items():
                ref.value = value
            return pack(self.run(branches[number], operands))

        def first_of(number: int) -> Any:
            if number == len(branches) - 1:
                return branch(number)
            return control.if_else(index > number, lambda: first_of(number + 1), lambda: branch(number))

        known = constant_value(index)
        return unpack(first_of(0) if known is None else branch(int(known)))

    def _counted_loop(self, body: Any, constants: Sequence[Any], initial: Sequence[Any], count: Any) -> list[Any]:
        """A carry that counts is computed from the step's number, so that loads can run ahead of it."""
        counters = jaxprs.increments(body, len(initial))
        carried = [position for position in range(len(initial)) if position not in counters]
        pack, unpack = self._threading(constants, [body.out_avals[position] for position in carried])

        def values(number: Any, carries: Sequence[Any]) -> list[Any]:
            found = dict(zip(carried, unpack(carries), strict=True))
            found |= {at: initial[at] + number.astype(initial[at].dtype) * step for at, step in counters.items()}
            return [found[position] for position in range(len(initial))]

        @control.fori(count, pack([initial[position] for position in carried]))
        def loop(number: Scalar, carries: Sequence[Any]) -> Any:
            results = self.run(body, [*constants, *values(number, carries)])
            return pack([results[position] for position in carried])

        return values(count, loop.results)

    def _on_scan(self, eqn: Any, *operands: Any) -> list[Any]:
        constants, initial, arrays = jaxprs.scan_operands(eqn, operands)
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        if arrays or len(eqn.outvars) > len(initial):
            raise self.refused("scan", "it steps through an array, or makes one. Index a Ref in a fori_loop")
        if length > 1:
            return self._counted_loop(body, constants, initial, c(length, np.int32))
        return self.run(body, operands) if length else list(initial)

    def _on_while(self, eqn: Any, *operands: Any) -> list[Any]:
        for_condition, for_body, initial = jaxprs.while_operands(eqn, operands)
        condition, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        if (count := _trip_count(condition, body, for_condition, initial)) is not None:
            return self._counted_loop(body, for_body, initial, count)
        if condition.out_avals[0].shape:
            raise self.refused("while", "its condition is an array, as under a vmap inside the kernel")
        pack, unpack = self._threading(operands, body.out_avals)
        last = control.while_loop(
            lambda carries: whole(self.run(condition, [*for_condition, *unpack(carries)])[0], ()),
            lambda carries: pack(self.run(body, [*for_body, *unpack(carries)])),
            pack(initial),
        )
        return unpack(last)

    def _on_remat2(self, eqn: Any, *operands: Any) -> list[Any]:
        return self.run(eqn.params["jaxpr"], operands)

    _on_checkpoint = _on_remat2

    # Products and sums

    def _on_dot_general(self, eqn: Any, *operands: Any) -> Any:
        (a, b), result = self._whole_operands(eqn, operands), eqn.outvars[0].aval
        (a_sums, b_sums), (a_batch, b_batch) = eqn.params["dimension_numbers"]
        if not a_sums or isinstance(a, Scalar) or isinstance(b, Scalar):
            raise self.refused("dot_general", "it sums over no dimension. Multiply with broadcasting")
        dtypes, precision = _operand_types(a.dtype, b.dtype, result.dtype, eqn.params["precision"])
        lefts, rights = (
            _matrices(a.astype(dtypes[0]), a_batch, a_sums, 1),
            _matrices(b.astype(dtypes[1]), b_batch, b_sums, 0),
        )
        products = [functools.partial(tile.dot, *pair, precision=precision) for pair in zip(lefts, rights, strict=True)]
        total = tile.stack([product() for product in products]) if len(products) > 1 else products[0]()
        if len(products) == 1 and (total.shape, total.dtype) == (result.shape, result.dtype):
            self._summands[eqn.outvars[0]] = True, lambda other: products[0](whole(other, result.shape))
        return total.astype(result.dtype).reshape(result.shape)

    def _on_mul(self, eqn: Any, x: Any, y: Any) -> Any:
        if x.dtype == y.dtype == eqn.outvars[0].aval.dtype and x.dtype in (np.float32, np.float64):
            self._summands[eqn.outvars[0]] = False, lambda other: arithmetic.apply("fma", x, y, other)
        return super().results(eqn, [x, y], None)

    def _on_add(self, eqn: Any, *operands: Any) -> Any:
        """As in XLA and Triton, a product and the one sum that takes it are one operation."""
        sides = [(x, other) for x, other in zip(eqn.invars, operands[::-1], strict=True) if self._is_summand(x)]
        for x, other in sorted(sides, key=lambda side: not self._summands[side[0]][0]):
            if not self._summands[x][0] or x.aval.shape == eqn.outvars[0].aval.shape:
                return self._summands[x][1](other)
        return super().results(eqn, list(operands), None)

    def _on_sub(self, eqn: Any, x: Any, y: Any) -> Any:
        if self._is_summand(eqn.invars[0]) and not self._summands[eqn.invars[0]][0]:
            return self._summands[eqn.invars[0]][1](-y)
        return super().results(eqn, [x, y], None)

    def _is_summand(self, atom: Any) -> bool:
        return not isinstance(atom, core.Literal) and atom in self._summands and self._uses[atom] == 1

    # Other operations on arrays

    def _on_convert_element_type(self, eqn: Any, x: Any) -> Any:
        return _converted(x, eqn.outvars[0].aval.dtype)

    def _on_reciprocal(self, eqn: Any, x: Any) -> Any:
        return arithmetic.apply("fast truediv" if eqn.params["approx"] else "truediv", 1, x)

    def _on_elementwise_inline_asm(self, eqn: Any, *operands: Any) -> list[Any]:
        if eqn.params["pack"] != 1 or not eqn.outvars[0].aval.shape:
            raise self.refused("elementwise_inline_asm", "it packs elements, or is of scalars")
        dtypes = [x.aval.dtype for x in eqn.outvars]
        return list(tile.inline_ptx(eqn.params["asm"], *self._whole_operands(eqn, operands), result_types=dtypes))

    def _on_broadcast_to(self, eqn: Any, x: Any) -> Any:
        return whole(x, eqn.outvars[0].aval.shape)

    def _on_concatenate(self, eqn: Any, *operands: Any) -> Tile:
        return tile.concatenate(self._whole_operands(eqn, operands), eqn.params["dimension"])

    def _on_stack(self, eqn: Any, *operands: Any) -> Tile:
        axis, shape = eqn.params["axis"], eqn.invars[0].aval.shape
        parts = (
            whole(
                x if isinstance(x, Scalar) else x.reshape(*x.shape[:axis], 1, *x.shape[axis:]),
                (*shape[:axis], 1, *shape[axis:]),
            )
            for x in operands
        )
        return tile.concatenate(list(parts), axis)

    def _on_split(self, eqn: Any, *operands: Any) -> list[Any]:
        (x,), ends = self._whole_operands(eqn, operands), np.cumsum([0, *eqn.params["sizes"]]).tolist()
        return [x[(*[slice(None)] * eqn.params["axis"], slice(*span))] for span in itertools.pairwise(ends)]

    def _on_unstack(self, eqn: Any, *operands: Any) -> list[Any]:
        (x,) = self._whole_operands(eqn, operands)
        return [x[(*[slice(None)] * eqn.params["axis"], position)] for position in range(len(eqn.outvars))]

    def _on_scan_along(self, eqn: Any, *operands: Any) -> Tile:
        if eqn.params["reverse"]:
            raise self.refused(eqn.primitive.name, "it runs in reverse")
        (x,), operation = self._whole_operands(eqn, operands), _SCANS[eqn.primitive.name]
        if operation in ("max", "min") and x.dtype.kind == "u":
            raise self.refused(eqn.primitive.name, f"it is of {x.dtype}")
        return x.like(tile_ops.SCAN(x, results=[x.type], operation=operation, axis=eqn.params["axis"]).result)

    def _on_argmax(self, eqn: Any, *operands: Any) -> Any:
        first = getattr(tile, eqn.primitive.name)(*self._whole_operands(eqn, operands), *eqn.params["axes"])
        return first.astype(eqn.params["index_dtype"])

    _on_argmin = _on_argmax

    def _on_dynamic_slice(self, eqn: Any, x: Any, *starts: Any) -> Any:
        """This is how JAX picks a row or a column of an array, which here is a reduction over a mask."""
        shape, sizes = eqn.invars[0].aval.shape, eqn.params["slice_sizes"]
        x = whole(x, shape)
        for axis, (start, size, length) in enumerate(zip(starts, sizes, shape, strict=True)):
            if (known := constant_value(start)) is not None or size == length:
                first = min(max(int(known or 0), 0), length - size)
                x = x[(*[slice(None)] * axis, slice(first, first + size))]
            elif size == 1:
                line = tile.arange(length).reshape([-1 if dim == axis else 1 for dim in range(len(shape))])
                bits = x if x.dtype == bool else x.bitcast(np.dtype(f"uint{types.dtype_bitwidth(x.dtype)}"))
                chosen = select(line == tile.clip(start, 0, length - 1), bits, c(0, bits.dtype))
                x = chosen.max(axis=axis, keepdims=True).bitcast(x.dtype)
            else:
                raise self.refused("dynamic_slice", "it takes several rows at a run-time start. Slice the Ref")
        return x


def _converted(x: Any, dtype: np.dtype[Any]) -> Any:
    """A zero stays a constant, since a load that is filled with zeros needs no code for that."""
    if is_zero(x) and dtype.itemsize > 1:
        return c(0, dtype)
    return primitives.emit("convert_element_type", {}, [x], dtype)


def _trip_count(condition: Any, body: Any, constants: Sequence[Any], initial: Sequence[Any]) -> Any:
    """Returns the steps of a `while` that counts up by ones to a fixed end, as a `fori_loop` does, or None."""
    jaxpr, counters = jaxprs.opened(condition), jaxprs.increments(body, len(initial))
    if (
        [eqn.primitive.name for eqn in jaxpr.eqns] != ["lt"]
        or jaxpr.outvars != jaxpr.eqns[0].outvars
        or jaxpr.constvars
    ):
        return None
    steps = {jaxpr.invars[len(constants) + position]: step for position, step in counters.items()}
    steps |= dict.fromkeys(jaxpr.invars[: len(constants)], 0)
    given, (counter, end) = dict(zip(jaxpr.invars, (*constants, *initial), strict=True)), jaxpr.eqns[0].invars
    if isinstance(counter, core.Literal) or steps.get(counter) != 1 or counter.aval.dtype.itemsize < 4:
        return None
    if not isinstance(end, core.Literal) and steps.get(end) != 0:
        return None
    stop = c(int(end.val), counter.aval.dtype) if isinstance(end, core.Literal) else given[end]
    return arithmetic.apply("max", stop, given[counter]) - given[counter]


def _operand_types(a: np.dtype[Any], b: np.dtype[Any], result: np.dtype[Any], precision: Any) -> tuple[list[Any], str]:
    """Returns the dtypes in which to multiply, and `tile.dot`'s precision."""
    presets = jax.lax.DotAlgorithmPreset
    if (
        isinstance(precision, presets)
        and precision.name.startswith(("BF16_BF16", "F16_F16"))
        and "_X" not in precision.name
    ):
        return [precision.supported_lhs_types[0]] * 2, "default"  # type: ignore[index]
    rough = (None, jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH, presets.DEFAULT, presets.TF32_TF32_F32)
    is_rough = any(x in rough for x in (precision if type(precision) is tuple else [precision]))
    if {a.name, b.name} <= set(FP8):
        return [a, b], "default"
    is_native = a == b and a.name in ACCUMULATORS and np.dtype(ACCUMULATORS[a.name]).itemsize >= result.itemsize
    is_integer = all(types.is_signed(x) is not None for x in (a, b, result))
    wide = np.int32 if is_integer else np.float64 if 8 in (a.itemsize, b.itemsize, result.itemsize) else np.float32
    if is_integer and result.itemsize > 4:
        raise NotImplementedError("mgpu sums integer products in 32 bits. Ask `dot` for an int32 result.")
    return [a if is_native else wide] * 2, "default" if is_rough else "highest"


def _matrices(x: Tile, batch: Sequence[int], summed: Sequence[int], k_axis: int) -> list[Tile]:
    """Returns an operand of a `dot_general` as a matrix for each element of the batch, with K along an axis."""
    free = [dim for dim in range(x.ndim) if dim not in (*batch, *summed)]
    groups = [batch, *((free, summed) if k_axis else (summed, free))]
    count, *sides = (math.prod(x.shape[dim] for dim in group) for group in groups)
    if count == 1:
        # Without its dimensions of 1, a loaded matrix reaches the tensor cores as it lies in memory.
        long = [dim for dim in range(x.ndim) if x.shape[dim] > 1] or [0]
        order = [long.index(dim) for group in groups for dim in group if dim in long]
        return [x.reshape([x.shape[dim] for dim in long]).transpose(order).reshape(sides)]
    stacked = x.transpose([dim for group in groups for dim in group]).reshape(count, *sides)
    return [stacked[position] for position in range(count)]
