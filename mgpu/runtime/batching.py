"""`jax.vmap` of a kernel: one launch, whose operands have the batch in front."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mgpu.ir import errors
from mgpu.runtime.payload import Buffer, Role
from mgpu.runtime.traced import TracedKernel


def batch_rule(primitive: Any, axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, kernel: TracedKernel) -> Any:
    """Binds the primitive once for the whole batch. An input that is not mapped is shared, and not copied."""
    if all(dim is None for dim in dims):
        return primitive.bind(*operands, kernel=kernel), [None] * len(kernel.results)
    shapes, result_dims = [(axis.size, *buffer.shape) for buffer in kernel.results], [0] * len(kernel.results)
    if axis.size == 0:
        return [jnp.empty(shape, x.dtype) for shape, x in zip(shapes, kernel.results, strict=True)], result_dims
    with errors.user_errors():
        if jax.export.is_symbolic_dim(axis.size):
            raise NotImplementedError(f"A kernel is built for fixed shapes, so its batch cannot be {axis.size}.")
        shared = frozenset(i for i, dim in enumerate(dims) if dim is None and kernel.buffers[i].role == Role.INPUT)
        batched = kernel.batched(axis.size, shared)
    operands = [
        x if i in shared else _stored_as(batched.buffers[i], _batch_first(x, dim, axis.size))
        for i, (x, dim) in enumerate(zip(operands, dims, strict=True))
    ]
    results = primitive.bind(*operands, kernel=batched)
    return [_without_padding(x, shape) for x, shape in zip(results, shapes, strict=True)], result_dims


def _batch_first(x: Any, dim: int | None, size: int) -> Any:
    return jnp.broadcast_to(x, (size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)


def _stored_as(buffer: Buffer, x: Any) -> Any:
    if x.shape == buffer.shape:
        return x
    rows = x.reshape(len(x), -1)
    return jnp.concatenate([rows, jnp.broadcast_to(rows[:, :1], (len(x), buffer.shape[1] - rows.shape[1]))], axis=1)


def _without_padding(x: Any, shape: tuple[int, ...]) -> Any:
    return x if x.shape == shape else x[:, : math.prod(shape[1:])].reshape(shape)
