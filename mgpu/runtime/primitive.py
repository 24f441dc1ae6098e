"""The JAX primitive that launches a kernel, and its rules."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from mgpu.ir import errors, jax_internals
from mgpu.ir.bindings import Value
from mgpu.runtime import devices, native
from mgpu.runtime.batching import batch_rule
from mgpu.runtime.payload import Role
from mgpu.runtime.sharding import meshes
from mgpu.runtime.traced import TracedKernel


@dataclasses.dataclass(frozen=True)  # `jax.export` stores an effect by its class.
class _RunsAnyway(jax_internals.Effect):
    """Keeps JAX from dropping a kernel that has no results: it can only be there to print or to assert."""


_RUNS_ANYWAY = _RunsAnyway()
for _allowed in jax_internals.ALLOWED_EFFECTS:
    _allowed.add_type(_RunsAnyway)

# Otherwise JAX's caches would keep a kernel's IR and code alive after its function is dropped.
jax_internals.weakref_cache_key_types.add(TracedKernel)

# Operands are the inputs, then the in-outs. Results are `kernel.results`.
kernel_p = Primitive("mgpu_kernel")
kernel_p.multiple_results = True


@kernel_p.def_impl
def _run_eagerly(*operands: jax.Array, kernel: TracedKernel) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(kernel_p.bind, kernel=kernel))(*operands)


@kernel_p.def_effectful_abstract_eval
def _result_types(*operands: ShapedArray, kernel: TracedKernel) -> tuple[list[Any], set[Any]]:
    results = [meshes.result_type(buffer.shape, buffer.dtype, operands) for buffer in kernel.results]
    return results, set() if kernel.has_outputs else {_RUNS_ANYWAY}


def _on_every_device(count: int, ctx: mlir.LoweringRuleContext, operands: Sequence[Value], kernel: TracedKernel) -> Any:
    """XLA cannot partition a side effect, so under a sharded jit each device gets whole arrays and its own launch."""
    mesh = meshes.mesh_of(ctx.avals_in)
    mesh = AbstractMesh((count,), ("devices",), (AxisType.Auto,)) if mesh.empty else mesh
    launch = functools.partial(kernel_p.bind, kernel=kernel)

    def whole(*arrays: jax.Array) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            arrays = tuple(jax.sharding.reshard(x, PartitionSpec()) if mesh.explicit_axes else x for x in arrays)
            return jax.shard_map(launch, in_specs=PartitionSpec(), out_specs=PartitionSpec())(*arrays)

    return mlir.lower_fun(whole)(ctx, *operands)


_collected = contextvars.ContextVar[list[TracedKernel] | None]("collected", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[list[TracedKernel]]:
    """Yields the list of the kernels that are lowered inside. They are not compiled, so that code cannot be run."""
    token = _collected.set(kernels := list[TracedKernel]())
    try:
        yield kernels
    finally:
        _collected.reset(token)


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: Value, kernel: TracedKernel) -> Any:
    if not kernel.has_outputs and (count := getattr(ctx.module_context.axis_context, "num_devices", 1)) > 1:
        return _on_every_device(count, ctx, operands, kernel)
    native.register_handler(platform)
    in_outs = [position for position, buffer in enumerate(kernel.buffers) if buffer.role == Role.IN_OUT]
    custom_call = jax.ffi.ffi_lowering(
        native.CALL_TARGET,
        operand_output_aliases={operand: result for result, operand in enumerate(in_outs)},
        has_side_effect=not kernel.has_outputs,
    )
    hidden = [jax.core.ShapedArray(buffer.shape, buffer.dtype) for buffer in kernel.hidden_buffers]
    ctx = ctx.replace(avals_out=[*ctx.avals_out, *hidden])
    for_export = ctx.module_context.lowering_parameters.for_export
    gpu = None if platform == "cpu" or for_export else devices.gpu_in_use()
    if (collected := _collected.get()) is not None:
        collected.append(kernel)
    attributes = kernel.call_attributes(platform, gpu, for_export) if collected is None else {}
    return custom_call(ctx, *operands, **attributes)[: len(kernel.results)]


for _platform in ("cpu", "cuda"):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), _platform)


def _refuse_derivative(*_: object, kernel: TracedKernel) -> Any:
    with errors.user_errors():
        raise NotImplementedError(
            f"JAX cannot differentiate the kernel {kernel.program.entry}. Pass its arguments through "
            "jax.lax.stop_gradient, or give it a rule, with another kernel for the backward pass:\n"
            "    f = jax.custom_vjp(kernel)\n"
            "    f.defvjp(lambda x: (f(x), x), lambda x, cotangent: (backward_kernel(x, cotangent),))\n"
            "mgpu.custom_derivatives takes a rule for forward mode too."
        )


ad.primitive_jvps[kernel_p] = _refuse_derivative
batching.fancy_primitive_batchers[kernel_p] = functools.partial(batch_rule, kernel_p)
native.register_built_handlers()
