"""A portable `pl.pallas_call` as a tile kernel.

Each point of the grid becomes a block, but for the axes that must run in order, which become loops inside it. A Ref is
a view of its array, so nothing is copied until the kernel loads it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mgpu.compiler.assembler import PerformanceWarning
from mgpu.dialect.pipeline import trace
from mgpu.ir import errors, jax_internals
from mgpu.ir.bindings import Value
from mgpu.ir.locations import SourceLine
from mgpu.ir.program import Schedule
from mgpu.lang.core import control
from mgpu.lang.core.scalars import Scalar, c, i32
from mgpu.lang.core.threads import block_idx
from mgpu.lang.memory.outputs import allow_unwritten
from mgpu.lang.memory.refs import Ref
from mgpu.pallas import grid_order, jaxprs
from mgpu.pallas.grid_order import Access
from mgpu.pallas.interpreter import KernelInterpreter
from mgpu.pallas.linear import Analysis, Linear
from mgpu.pallas.views import Coordinate, Held, Reference, View, whole
from mgpu.runtime import devices
from mgpu.runtime.kernels import jitted
from mgpu.tile.interpreter import at_line, line_of
from mgpu.tile.kernels import TileSpec

_LARGEST_Y_OR_Z = 65535


def is_portable(params: Mapping[str, Any]) -> bool:
    """Returns whether a `pallas_call` uses nothing of the Mosaic GPU back end."""
    names, jaxpr = jax_internals.pallas(), params["jaxpr"]
    if params["mesh"] is not None or isinstance(params["compiler_params"], names.MosaicParams):
        return False
    own = {x for x in vars(names.mosaic_primitives).values() if isinstance(x, core.Primitive)}
    spaces = (type(x.aval.memory_space).__module__ for x in jaxpr.invars)
    return not any(eqn.primitive in own for eqn in jaxprs.equations(jaxpr)) and not any(
        "mosaic_gpu" in x for x in spaces
    )


def call(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    """Runs a `pallas_call` that has these parameters."""
    jaxpr = params["jaxpr"]
    line = SourceLine(jaxpr.debug_info.func_filename or "<kernel>", jaxpr.debug_info.func_lineno or 0)
    try:
        return _Kernel(operands, params, line).run()
    except errors.USER_ERRORS as error:
        errors.locate(error, line)
        raise


@dataclasses.dataclass(eq=False)
class _Array:
    """One of the tile kernel's arrays. An input that it changes, or an output that starts as an input, is an in-out."""

    type: jax.ShapeDtypeStruct
    initial: jax.Array | None
    is_written: bool
    name: str

    @property
    def group(self) -> int:
        """0 for an input, 1 for an in-out and 2 for an output."""
        return self.is_written + (self.initial is None)


@dataclasses.dataclass(eq=False)
class _Ref:
    """One of the Pallas kernel's parameters. Scalar prefetch has no mapping, and nor has scratch."""

    variable: Any
    array: _Array | None
    mapping: Any = None
    is_scratch: bool = False
    is_held: bool = False


class _Spec(TileSpec):
    """The checker's findings call each array by the name of its Ref."""

    names: list[str]

    def argument_names(self) -> list[str]:
        return self.names


class _Kernel:
    """What is decided for one call, and the body that follows from it."""

    def __init__(self, operands: Sequence[jax.Array], params: Mapping[str, Any], line: SourceLine) -> None:
        self.jaxpr, self.mapping, self._options = params["jaxpr"], params["grid_mapping"], params["compiler_params"]
        self.line, self._name = line, params["name"] or self.jaxpr.debug_info.func_name
        self._is_for_triton = hasattr(self._options, "num_warps")
        if self.mapping.num_dynamic_grid_bounds:
            raise NotImplementedError(
                "mgpu needs a portable kernel's grid when it compiles it. Launch the largest, and skip the rest with "
                "pl.when."
            )
        self.grid: tuple[int, ...] = tuple(map(int, self.mapping.grid))
        mappings = [*[None] * self.mapping.num_index_operands, *self.mapping.block_mappings]
        names = [*(self.jaxpr.debug_info.arg_names or ()), *[""] * len(self.jaxpr.invars)]
        self.refs = [_Ref(x, None, mapping) for x, mapping in zip(self.jaxpr.invars, mappings, strict=False)]
        self._outputs = self.refs[len(operands) :]
        for ref, x, name in zip(self.refs, (*operands, *params["out_avals"]), names, strict=False):
            is_output = ref in self._outputs
            is_written = any(eqn.primitive.name not in jaxprs.READS for eqn in self._accesses(ref))
            ref.array = _Array(
                jax.ShapeDtypeStruct(x.shape, x.dtype), None if is_output else x, is_output or is_written, name
            )
        aliases = [(self.refs[source], self._outputs[result]) for source, result in params["input_output_aliases"]]
        for source, result in aliases:
            assert source.array is not None and result.array is not None
            result.array.initial = source.array.initial
        self.refs += [_Ref(x, None, is_scratch=True) for x in self.jaxpr.invars[len(mappings) :]]
        self.ordered: list[int] = []
        if 0 not in self.grid:
            self._decide(aliases)

    def _accesses(self, ref: _Ref) -> list[core.JaxprEqn]:
        return list(jaxprs.accesses(self.jaxpr, ref.variable))

    def _decide(self, aliases: Sequence[tuple[_Ref, _Ref]]) -> None:
        self.ordered = self._ordered_axes()
        for source, result in aliases:
            if not self._accesses(source) or self._can_share(source, result):
                source.array = result.array
        for ref in self.refs:
            stays = ref in self._outputs and not grid_order.axes_used(ref.mapping, len(self.grid)) & {*self.ordered}
            if ref.is_scratch or (stays and self.ordered and self._accesses(ref)):
                ref.is_held = jaxprs.is_used_whole(self.jaxpr, ref.variable)
            if ref.is_scratch and not ref.is_held:
                shape = (*(self.grid[axis] for axis in self.parallel), *ref.variable.aval.shape)
                ref.array = _Array(jax.ShapeDtypeStruct(shape, ref.variable.aval.dtype), None, True, "scratch")

    def _can_share(self, source: _Ref, result: _Ref) -> bool:
        """Returns whether an aliased input can be read from its output's memory. Otherwise XLA copies it."""
        assert source.array is not None
        if source.mapping is None or source.array.is_written or not _same_blocks(source.mapping, result.mapping):
            return False
        return not grid_order.revisited_axes(result.mapping, self.grid) or (self._is_for_triton and not self.ordered)

    def _ordered_axes(self) -> list[int]:
        """Returns the axes whose points must run one after another."""
        grid, written = self.grid, [ref for ref in self.refs if ref.array is not None and ref.array.is_written]
        own = [axis for axis in range(len(grid)) if axis not in self.mapping.vmapped_dims]
        declared = dict(zip(own, getattr(self._options, "dimension_semantics", None) or (), strict=False))
        doubtful = [axis for axis in range(len(grid)) if "parallel" not in str(declared.get(axis)).lower()]
        # Scratch may carry anything from one point to the next.
        has_scratch = any(ref.is_scratch for ref in self.refs)
        ordered = {axis for axis in doubtful if has_scratch and axis in own and grid[axis] > 1}
        revisits = [
            (ref, axis)
            for ref in written
            for axis in (grid_order.revisited_axes(ref.mapping, grid) if ref.mapping else range(len(grid)))
            if axis in doubtful and axis not in ordered
        ]
        if revisits and not has_scratch:
            ordered |= self._unproven(revisits)
        return sorted(ordered | {axis for _, axis in revisits if has_scratch})

    def _unproven(self, revisits: Sequence[tuple[_Ref, int]]) -> set[int]:
        """Traces the kernel once, and returns the axes along which its accesses of a revisited block may meet."""
        found, arrays = set[int](), self._arrays

        def judge(accesses: Sequence[Access], program_ids: Sequence[Value]) -> None:
            for ref, axis in revisits:
                own = [x for x in accesses if arrays[x.view.number] is ref.array]
                if grid_order.keeps_apart(own, program_ids, self.grid, axis):
                    continue
                is_mapped = ref.mapping is not None and axis in grid_order.axes_used(ref.mapping, len(self.grid))
                is_steered = not is_mapped and all(grid_order.depends_on(x.view, program_ids[axis]) for x in own)
                # Triton ran all points at once, so the author of such a kernel has kept them apart.
                if not (is_steered and self._is_for_triton):
                    found.add(axis)
                if is_steered and not self._is_for_triton:
                    errors.warn(
                        f"{self.line}: axis {axis} of this kernel's grid runs in order, since its points may use the "
                        f"same elements of {ref.array.name or 'an output'}. If they never do, give that a BlockSpec, "  # type: ignore[union-attr]
                        "or pass compiler_params=mgpu.pallas.CompilerParams().",
                        PerformanceWarning,
                    )

        trace(self._spec(judge), devices.current_target())
        return found

    # The launch

    @property
    def parallel(self) -> list[int]:
        """The axes whose points are blocks, fastest first. Neighbours in a launch should share the most input."""

        def shared_bytes(axis: int) -> int:
            blocks = (
                ref
                for ref in self.refs
                if ref.mapping and axis not in grid_order.axes_used(ref.mapping, len(self.grid))
            )
            return sum(ref.variable.aval.size * ref.variable.aval.dtype.itemsize for ref in blocks)

        axes = [axis for axis, size in enumerate(self.grid) if size > 1 and axis not in self.ordered]
        return sorted(axes, key=lambda axis: (shared_bytes(axis), axis), reverse=True)

    @property
    def _groups(self) -> list[list[int]]:
        """The axes that each dimension of the launch stands for."""
        axes = self.parallel
        groups = [axes[:1], axes[1:2], axes[2:]]
        fits = all(math.prod(self.grid[axis] for axis in group) <= _LARGEST_Y_OR_Z for group in groups[1:])
        return groups if fits else [axes, [], []]

    @property
    def _arrays(self) -> list[_Array]:
        """The inputs, the in-outs and the outputs."""
        arrays = dict.fromkeys(ref.array for ref in self.refs if ref.array is not None)
        return sorted(arrays, key=lambda x: x.group)

    def _spec(self, judge: Callable[..., None] = lambda *_: None) -> TileSpec:
        groups: list[list[_Array]] = [[], [], []]
        for x in self._arrays:
            groups[x.group].append(x)
        inputs, inouts, outputs = (tuple(x.type for x in group) for group in groups)
        grid = [math.prod(self.grid[axis] for axis in group) for group in self._groups]
        body = functools.partial(self._body, grid, judge)
        spec = _Spec(body, grid, self._name, Schedule(), in_shape=inputs, out_shape=outputs, inout_shape=inouts)
        spec.defined_at, spec.names = self.line, [x.name for x in self._arrays]
        return spec

    def run(self) -> list[jax.Array]:
        """Launches the kernel, and returns the call's results."""
        arrays = self._arrays
        if 0 in self.grid:
            values = {
                x: jax.numpy.zeros(x.type.shape, x.type.dtype) if x.initial is None else x.initial for x in arrays
            }
        else:
            results = jax.tree.leaves(jitted(self._spec())(*(x.initial for x in arrays if x.initial is not None)))
            written = sorted((x for x in arrays if x.is_written), key=lambda x: x.initial is not None)
            values = dict(zip(written, results, strict=True))
        return [values[ref.array] for ref in self._outputs]  # type: ignore[index]

    # The body

    def _body(self, launch: Sequence[int], judge: Callable[..., None], *buffers: Ref) -> None:
        with at_line(self.line):
            ids = [c(0, np.int32) for _ in self.grid]
            for dim, group in enumerate(self._groups):
                rest = i32(block_idx(dim))
                for axis in group:
                    ids[axis], rest = rest % self.grid[axis] if axis != group[-1] else rest, rest // self.grid[axis]
            atoms, accesses = [Value(x) for x in ids], list[Access]()
            analysis = Analysis(launch, [x for x, size in zip(atoms, self.grid, strict=True) if size > 1])
            point = _Point(self, dict(zip(self._arrays, buffers, strict=True)), analysis, accesses)
            point.run(ids)
            for array in (ref.array for ref in self.refs if ref.is_scratch and ref.array is not None):
                allow_unwritten(buffers[self._arrays.index(array)])
            judge(accesses, atoms)


class _Point:
    """Builds the code of one block, which takes each point along the ordered axes in turn."""

    def __init__(
        self, kernel: _Kernel, buffers: Mapping[_Array, Ref], analysis: Analysis, accesses: list[Access]
    ) -> None:
        self._kernel, self._buffers, self._analysis, self._accesses = kernel, buffers, analysis, accesses

    def _interpreter(self, ids: Sequence[Scalar]) -> KernelInterpreter:
        own = [axis for axis in range(len(ids)) if axis not in self._kernel.mapping.vmapped_dims]
        return KernelInterpreter(
            [ids[axis] for axis in own],
            [self._kernel.grid[axis] for axis in own],
            (self._kernel.mapping.grid_names or ())[-len(own) :],
            lambda view, atomic: self._accesses.append(Access(view, atomic)),
        )

    def run(self, ids: Sequence[Scalar]) -> None:
        kernel = self._kernel
        outputs = {ref: self._view(ref, ids) for ref in kernel.refs if ref.is_held and not ref.is_scratch}
        held = {ref: Held(c(0, ref.variable.aval.dtype), ref.variable.aval.shape) for ref in kernel.refs if ref.is_held}
        for ref, view in outputs.items():
            if ref.array is not None and ref.array.initial is not None:
                held[ref].value = view.load()
        self._steps(list(ids), kernel.ordered, held)
        for ref, view in outputs.items():
            view.store(held[ref].value)

    def _steps(self, ids: list[Scalar], axes: Sequence[int], held: Mapping[_Ref, Held]) -> None:
        if not axes:
            refs: list[Reference] = [held.get(ref) or self._view(ref, ids) for ref in self._kernel.refs]
            # In a backward pass, JAX gives every equation the line that asked for the gradient.
            jaxpr = self._kernel.jaxpr
            has_own_lines = any(getattr(line_of(x), "file", None) == self._kernel.line.file for x in jaxpr.eqns)
            self._interpreter(ids).run(jaxpr, refs, None if has_own_lines else self._kernel.line)
            return

        def carries() -> tuple[Any, ...]:
            return tuple(whole(x.value, x.shape) for x in held.values())

        def resume(values: Sequence[Any]) -> None:
            for x, value in zip(held.values(), values, strict=True):
                x.value = value

        @control.fori(c(self._kernel.grid[axes[0]], np.int32), carries())
        def loop(number: Scalar, values: Sequence[Any]) -> tuple[Any, ...]:
            resume(values)
            self._steps([number if axis == axes[0] else x for axis, x in enumerate(ids)], axes[1:], held)
            return carries()

        resume(loop.results)

    def _view(self, ref: _Ref, ids: Sequence[Scalar]) -> View:
        """Returns the block of its array that a parameter has at one point of the grid."""
        assert ref.array is not None
        kernel, shape = self._kernel, ref.variable.aval.shape
        if ref.mapping is None:
            starts: list[Any] = [ids[axis] for axis in kernel.parallel] if ref.is_scratch else []
            forms = [self._analysis.form(x) or Linear() for x in starts] + [
                Linear(steps={dim: 1}) for dim in range(len(shape))
            ]
        else:
            prefetched = [self._view(x, ids) for x in kernel.refs[: kernel.mapping.num_index_operands]]
            indices = self._interpreter(ids).run(ref.mapping.index_map_jaxpr, [*ids, *prefetched])
            forms, dims = [], iter(range(len(shape)))
            for index, block in zip(indices, ref.mapping.block_shape, strict=False):
                form, kind = self._analysis.form(index) or Linear(), type(block).__name__
                if kind == "Blocked":
                    form = Linear(steps={next(dims): 1}).plus(form, block.block_size)
                elif kind == "Element":
                    form = Linear(-block.padding[0], {next(dims): 1}).plus(form)
                elif kind != "Squeezed":
                    raise NotImplementedError(
                        f"mgpu cannot compile a BlockSpec with a pl.{kind}. Use sizes or pl.Element."
                    )
                forms.append(form)
        forms = [dataclasses.replace(x, steps={dim: 1 for dim in x.steps if shape[dim] > 1}) for x in forms]
        number = list(self._buffers).index(ref.array)
        return View(self._buffers[ref.array], number, tuple(map(Coordinate, forms)), shape, self._analysis)


def _same_blocks(first: Any, second: Any) -> bool:
    return bool(first.block_shape == second.block_shape and str(first.index_map_jaxpr) == str(second.index_map_jaxpr))
