"""`compile` and `explain`: a look inside the kernels that a function calls, with nothing run."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from mgpu.compiler import dumps
from mgpu.compiler.pipeline import CompiledKernel
from mgpu.ir.program import Program
from mgpu.runtime import devices
from mgpu.runtime.primitive import collecting, kernel_p
from mgpu.runtime.traced import TracedKernel

# Other libraries' primitives, whose kernels mgpu builds only when they are lowered. `mgpu.pallas.install` sets this.
BUILT_WHEN_LOWERED: Collection[core.Primitive] = ()


def compile(fn: Callable[..., Any], *args: object, target: str | None = None) -> tuple[CompiledKernel, ...]:
    """Compiles each kernel that `fn(*args)` calls, in the order of the calls. It needs no GPU, and runs nothing.

    `fn` is a kernel or any JAX function, and `args` are arrays or ShapeDtypeStructs. Each result has `mlir`, `llvm`,
    `ptx`, `sass`, `cubin` and `resources`.
    """
    kernels = tuple(kernel.compiled() for kernel in traced_calls(fn, args, target))
    for kernel in kernels:
        dumps.dump(kernel)
        kernel.check_registers(always=True)
    return kernels


def explain(fn: Callable[..., Any], *args: object, target: str | None = None) -> str:
    """Returns, for each source line of tile-level code, its layouts, their reason, conversions and bank conflicts.

    `fn` is a kernel, or any JAX function that calls kernels followed by its arguments. For a fused kernel it also
    says which of its neighbours were left out, and why.
    """
    kernels = dict.fromkeys(traced_calls(fn, args or getattr(fn, "argument_shapes", ()), target))
    return "\n\n".join(explanation(kernel.program) for kernel in kernels) or "It calls no kernel."


def explanation(program: Program) -> str:
    """Returns what `explain` says of one kernel."""
    inference = program.inference
    account = (inference and inference.explanation) or "It has no tile-level ops: its code names every layout."
    return "\n".join((f"Kernel {program.entry}, for {program.target.name}", *program.notes, account))


def traced_calls(fn: Callable[..., Any], args: Sequence[object], target: str | None) -> Iterator[TracedKernel]:
    """Returns the kernels that `fn(*args)` calls, traced but not compiled."""
    with contextlib.nullcontext() if target is None else devices.target(target):
        # A new function each time: JAX's cache of traces does not see MGPU_TARGET change.
        jaxpr = jax.make_jaxpr(lambda *arguments: fn(*arguments))(*args)
        if not any(equation.primitive in BUILT_WHEN_LOWERED for equation in _equations(jaxpr)):
            return kernels_in(jaxpr)
        # Pallas asks the default device for its architecture.
        with devices.target(devices.current_name()), jax.default_device("cpu"), collecting() as kernels:
            jax.jit(lambda *arguments: fn(*arguments)).trace(*args).lower(lowering_platforms=("cpu",))
        return iter(kernels)


def kernels_in(node: Any) -> Iterator[TracedKernel]:
    """Yields the kernel of each call in a jaxpr, at any depth."""
    return (equation.params["kernel"] for equation in _equations(node) if equation.primitive is kernel_p)


def _equations(node: Any) -> Iterator[core.JaxprEqn]:
    if isinstance(node, (tuple, list)):
        for item in node:
            yield from _equations(item)
    elif isinstance(node, (core.Jaxpr, core.ClosedJaxpr)):
        for equation in node.eqns:
            yield equation
            yield from _equations(list(equation.params.values()))
