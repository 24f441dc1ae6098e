"""`mgpu.tile.kernel`: a body that only says what each block computes becomes a JAX function."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from mgpu.ir import errors
from mgpu.ir.program import Schedule
from mgpu.lang.launch.context import LaunchContext
from mgpu.lang.launch.spec import KernelSpec, LoweringSemantics
from mgpu.lang.memory.refs import level
from mgpu.layouts import WARPGROUP_SIZE
from mgpu.runtime.kernels import jitted
from mgpu.tile import references

_CHOICES: dict[str, tuple[object, ...]] = {
    "unit": ("tcgen05", "wgmma", "mma.sync", "fma"),
    "loads": ("tma", "cp.async", "direct"),
    "stores": ("tma", "direct"),
    "multicast": ("x", "y", "z", False),
    **dict.fromkeys(("specialize", "overlap", "persistent", "prefetch"), (True, False)),
}
_MOST = {"warpgroups": 8, "stages": 16, "raster": 2**30, "occupancy": 16}


def kernel(
    body: Callable[..., None],
    *,
    grid: int | Sequence[int],
    out_shape: Any,
    inouts: int = 0,
    name: str | None = None,
    warpgroups: int | None = None,
    unit: Literal["tcgen05", "wgmma", "mma.sync", "fma"] | None = None,
    loads: Literal["tma", "cp.async", "direct"] | None = None,
    stores: Literal["tma", "direct"] | None = None,
    stages: int | None = None,
    specialize: bool | None = None,
    overlap: bool | None = None,
    persistent: bool | None = None,
    raster: int | None = None,
    multicast: Literal["x", "y", "z", False] | None = None,
    prefetch: bool | None = None,
    occupancy: int | None = None,
) -> Callable[..., Any]:
    """Returns the function that runs `body(*arguments, *outputs)` once for each point of `grid`.

    It takes JAX's arrays or PyTorch's tensors, and is traced for each set of shapes. The keywords from `warpgroups` on
    each override one decision of the compiler, which `mgpu.explain` shows.

    Args:
        body: Gets a reference for each argument and each output.
        grid: One to three sizes. `mgpu.block_idx` gives the point.
        out_shape: A ShapeDtypeStruct, or a tuple of pytrees of them.
        inouts: How many of the last arguments the body may change. They are returned after the outputs.
        name: The kernel's name in profiles and messages, by default the body's.
        warpgroups: How many warpgroups share each tile.
        unit: What multiplies.
        loads: How tiles reach shared memory, or "direct" for straight into registers.
        stores: Whether tiles leave through shared memory and TMA, or straight from registers.
        stages: How many tiles each load in a loop may have in shared memory.
        specialize: Whether one more warpgroup starts the TMA loads.
        overlap: Whether products may run on into the next step of their loop.
        persistent: Whether a block stays on its multiprocessor and takes many points.
        raster: Blocks that run together lie in groups of this many along x.
        multicast: The dimension along which pairs of blocks share their loads, or False.
        prefetch: Whether tiles that are loaded late, straight into registers, may first be fetched into the L2 cache.
        occupancy: How many blocks the registers must leave room for on a multiprocessor.
    """
    pairs = "" if multicast is False else multicast
    schedule = Schedule(
        warpgroups, unit, loads, stores, stages, specialize, overlap, persistent, raster, pairs, prefetch, occupancy
    )
    with errors.user_errors():
        _check_keywords(vars(schedule) | {"multicast": multicast})
        make_spec = functools.partial(TileSpec, body, _three_sizes(grid), name, schedule)
        entry = make_spec(in_shape=(), out_shape=(), inout_shape=()).entry
        if not isinstance(inouts, int) or inouts < 0:
            raise ValueError(f"`inouts` counts the last arguments that the body may change, and is {inouts!r}.")

    def shapes(arguments: tuple[object, ...]) -> tuple[Any, Any, Any]:
        if len(arguments) < inouts:
            raise TypeError(f"The kernel has {inouts} in-outs, but got {len(arguments)} arguments.")
        return arguments[: len(arguments) - inouts], out_shape, arguments[len(arguments) - inouts :]

    def on_arrays(*arguments: Any) -> Any:
        with errors.user_errors():
            in_shape, _, inout_shape = shapes(arguments)
            spec = make_spec(in_shape=in_shape, out_shape=out_shape, inout_shape=inout_shape)
        return jitted(spec)(*arguments)

    on_arrays.__name__ = on_arrays.__qualname__ = entry
    for_jax, for_torch = jax.jit(on_arrays), dict[object, Callable[..., Any]]()

    def call(*arguments: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or not _has_tensor(arguments, torch.Tensor):
            return for_jax(*arguments)
        from mgpu.runtime.pytorch import function

        if (key := function.signature(arguments)) not in for_torch:
            for_torch[key] = function.build(shapes(arguments), make_spec)
        return for_torch[key](*arguments)

    call.__name__ = call.__qualname__ = entry
    return call


def _has_tensor(tree: object, tensor: type) -> bool:
    """`torch.compile` cannot follow JAX's functions on pytrees."""
    if isinstance(tree, (tuple, list, dict)):
        return any(_has_tensor(x, tensor) for x in (tree.values() if isinstance(tree, dict) else tree))
    return isinstance(tree, tensor)


def _three_sizes(grid: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(grid) if isinstance(grid, (tuple, list)) else (grid,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, (int, np.integer)) and size > 0 for size in sizes):
        raise ValueError(f"`grid` has one to three positive integers, and is {grid!r}. Round up with mgpu.ceil_div.")
    return (*map(int, sizes), 1, 1)[:3]


def _check_keywords(given: dict[str, Any]) -> None:
    for name, value in ((name, value) for name, value in given.items() if value is not None):
        if name in _MOST and (
            isinstance(value, bool) or not (isinstance(value, (int, np.integer)) and 1 <= value <= _MOST[name])
        ):
            raise ValueError(f"`{name}` is an integer from 1 to {_MOST[name]:,}, or None, and not {value!r}.")
        if name in _CHOICES and not any(type(value) is type(x) and value == x for x in _CHOICES[name]):
            raise ValueError(f"`{name}` is {', '.join(map(repr, _CHOICES[name]))} or None, and not {value!r}.")


class TileSpec(KernelSpec):
    """The body is traced as if one warpgroup ran it. It gets neither a context nor scratch."""

    def __init__(
        self, body: Callable[..., None], grid: Sequence[int], name: str | None, schedule: Schedule, **shapes: Any
    ) -> None:
        options: dict[str, Any] = {
            "kernel_name": name,
            "thread_semantics": LoweringSemantics.Warpgroup,
            "schedule": schedule,
        }
        super().__init__(body, grid, (WARPGROUP_SIZE, 1, 1), smem_scratch_shape=(), **shapes | options)
        self._own_body, self.body = body, self._run

    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self._own_body).parameters.values())

    def _run(self, ctx: LaunchContext, *refs: object) -> object:
        arrays = jax.tree.map(lambda ref: references.ArrayRef(ref, ref.dtype), refs[:-1])
        try:
            inspect.signature(self._own_body).bind(*arrays)
        except TypeError as mismatch:
            raise TypeError(
                f"The body is called with {len(arrays)} references: one for each argument, and then one for each "
                f"output. Its parameters do not fit them: {mismatch}."
            ) from None
        with level.set_to(references.KernelLevel()), references.input_count.set_to(len(self.inputs.shapes)):
            return self._own_body(*arrays)
