"""`compile`: every stage of the kernels that a function calls, with nothing run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from mgpu.compiler import dumps
from mgpu.compiler.pipeline import CompiledKernel
from mgpu.runtime import devices
from mgpu.runtime.primitive import kernel_p
from mgpu.runtime.traced import TracedKernel


def compile(fn: Callable[..., Any], *args: Any, target: str | None = None) -> tuple[CompiledKernel, ...]:
    """Compiles each kernel that `fn(*args)` calls, in the order of the calls. It needs no GPU, and runs nothing.

    `fn` is a kernel or any JAX function, and `args` are arrays or ShapeDtypeStructs. Each result has `mlir`, `llvm`,
    `ptx`, `sass`, `cubin` and `resources`.
    """
    with contextlib.nullcontext() if target is None else devices.target(target):
        # A new function each time: JAX's cache of traces does not see MGPU_TARGET change.
        jaxpr = jax.make_jaxpr(lambda *arguments: fn(*arguments))(*args)
    kernels = tuple(kernel.compiled() for kernel in _calls(jaxpr))
    for kernel in kernels:
        dumps.dump(kernel)
        kernel.check_registers(always=True)
    return kernels


def _calls(node: Any) -> Iterator[TracedKernel]:
    if isinstance(node, (tuple, list)):
        for item in node:
            yield from _calls(item)
    elif isinstance(node, (core.Jaxpr, core.ClosedJaxpr)):
        for equation in node.eqns:
            if equation.primitive is kernel_p:
                yield equation.params["kernel"]
            else:
                yield from _calls(list(equation.params.values()))
