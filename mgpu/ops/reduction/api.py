"""`reduce`: checks its arguments, and says how to shard and differentiate it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import mgpu
from mgpu.ops.arguments import check_array
from mgpu.ops.reduction.passes import JOINED_BY, NEED_AN_ELEMENT, reduce_axes


def reduce(x: Any, op: str, axis: int | Sequence[int] | None = None, *, nan_propagate: bool = True) -> jax.Array:
    """Reduces one axis of an array, several, or with None all. The result has the array's dtype.

    `op` is "sum", "prod", "max", "min", "abssum", "absmax", "and", "or" or "xor". Floats narrower than 32 bits are
    summed and multiplied in f32, and integers wrap. Without `nan_propagate`, a number beats NaN in a maximum or a
    minimum. On one GPU, the same input always gives the same bits.
    """
    check_array("reduce", "x", x, jnp.floating, jnp.integer, jnp.bool_)
    if op not in JOINED_BY:
        raise ValueError(f"`op` is one of {', '.join(JOINED_BY)}, and not {op!r}.")
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(x.dtype))
    if jax.dtypes.itemsize_bits(dtype) < 8:
        raise TypeError(f"reduce takes elements of 8 bits or more, and not {dtype}. Use .astype().")
    if mgpu.is_signed(dtype) is None if op in ("and", "or", "xor") else dtype == np.bool_ and op.endswith("sum"):
        raise TypeError(f"{op!r} is not defined on {dtype}. Convert the array to an integer type.")
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if op in NEED_AN_ELEMENT and any(x.shape[dim] == 0 for dim in axes):
        raise ValueError(f"{op!r} has no value for no elements, and an axis {axes} of shape {x.shape} is empty.")
    return _differentiable(x, op, axes, bool(nan_propagate))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _differentiable(x: jax.Array, op: str, axes: tuple[int, ...], nan_propagate: bool) -> jax.Array:
    result: jax.Array = _along_kept_axes(x.ndim, axes)(x, op=op, axes=axes, nan_propagate=nan_propagate)
    return result


def _forward(x: jax.Array, op: str, axes: tuple[int, ...], nan_propagate: bool) -> Any:
    result = _differentiable(x, op, axes, nan_propagate)
    return result, (x, result)


def _backward(op: str, axes: tuple[int, ...], nan_propagate: bool, saved: Any, cotangent: jax.Array) -> Any:
    x, result = saved

    def total(values: jax.Array, op: str = "sum") -> jax.Array:
        return jnp.expand_dims(reduce(values, op, axes), axes)

    wide = x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)
    slope = jnp.where(wide < 0, -1, 1) if op.startswith("abs") else jnp.ones_like(wide)
    if op in NEED_AN_ELEMENT:  # Ties share the gradient, as in JAX.
        is_chosen = (wide * slope == jnp.expand_dims(result, axes).astype(wide.dtype)).astype(wide.dtype)
        slope *= is_chosen / total(is_chosen)
    elif op == "prod":
        is_zero, factors = (wide == 0).astype(wide.dtype), jnp.where(wide == 0, 1, wide)
        slope = jnp.where(total(is_zero) > is_zero, 0, total(factors, "prod") / factors)
    return ((slope * jnp.expand_dims(cotangent, axes).astype(wide.dtype)).astype(x.dtype),)


_differentiable.defvjp(_forward, _backward)


@functools.cache
def _along_kept_axes(rank: int, axes: tuple[int, ...]) -> Any:
    names = " ".join("_" if dim in axes else f"d{dim}" for dim in range(rank))
    return mgpu.partitioned(reduce_axes, f"{names} -> {names.replace('_', '')}")
