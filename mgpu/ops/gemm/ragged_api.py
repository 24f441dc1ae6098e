"""`ragged_dot`: checks its arguments, brings them into the kernels' form, and says how to differentiate it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

import mgpu
from mgpu.ops.arguments import as_i32
from mgpu.ops.gemm.arguments import check_arrays, check_depths, options_of
from mgpu.ops.gemm.copies import along_k
from mgpu.ops.gemm.product import Options, gradient_dtype, ragged_depth_product, ragged_rows_product
from mgpu.ops.gemm.sharding import depth_name, on_shards


def ragged_dot(
    lhs: Any, rhs: Any, group_sizes: Any, precision: Any = None, preferred_element_type: Any = None
) -> jax.Array:
    """Multiplies each group of rows of the `(M, K)` `lhs` by its own matrix of the `(G, K, N)` `rhs`.

    As in `jax.lax.ragged_dot`, `group_sizes` counts the rows of each group, and rows after the last group give zeros.
    A negative size counts as zero, and sizes that pass row M are cut there. Types are as for `matmul`.
    """
    check_arrays("ragged_dot", lhs, rhs, group_sizes, ranks=(2, 3, 1))
    options = options_of("ragged_dot", lhs, rhs, precision, preferred_element_type)
    check_depths("ragged_dot", lhs, rhs, lhs.shape[1], rhs.shape[1])
    if not jnp.issubdtype(group_sizes.dtype, jnp.integer) or len(group_sizes) != len(rhs):
        raise TypeError(
            f"ragged_dot requires an integer size for each of the {len(rhs)} matrices of rhs, "
            f"got {group_sizes.dtype} of shape {group_sizes.shape}."
        )
    k = depth_name(options.out_dtype)
    return on_shards(_by_rows, f"_ {k}, _ {k} n, _ -> _ n")(lhs, rhs, group_sizes, is_k_major=False, options=options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
@functools.partial(jax.jit, static_argnums=(3, 4))
def _by_rows(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, is_k_major: bool, options: Options) -> jax.Array:
    m, n = len(lhs), rhs.shape[1 if is_k_major else 2]
    if lhs.size == 0 or rhs.size == 0:
        return jnp.zeros((m, n), options.out_dtype)
    rereads = (0, 0) if mgpu.is_fusing() else (n // 128, m // len(rhs) // 128)

    @mgpu.fuse
    def product(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        operands = along_k(lhs, True, rereads[0]), along_k(rhs, is_k_major, rereads[1])
        return ragged_rows_product(*operands, as_i32(sizes), options=options)

    return product(lhs, rhs, sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
@functools.partial(jax.jit, static_argnums=3)
def _by_depth(x: jax.Array, y: jax.Array, sizes: jax.Array, options: Options) -> jax.Array:
    """Returns `x[rows].T @ y[rows]` for the rows of each group."""
    if x.size == 0 or y.size == 0 or sizes.size == 0:
        return jnp.zeros((len(sizes), x.shape[1], y.shape[1]), options.out_dtype)
    product = mgpu.fuse(lambda x, y, sizes: ragged_depth_product(x.T, y.T, as_i32(sizes), options=options))
    return product(x, y, sizes)


def _for_gradients(options: Options, *arrays: jax.Array) -> tuple[Options, list[jax.Array]]:
    dtype = gradient_dtype(arrays[0].dtype)
    return dataclasses.replace(options, out_dtype=dtype), [x.astype(dtype) for x in arrays]


def _rows_backward(is_k_major: bool, options: Options, saved: Any, cotangent: jax.Array) -> Any:
    lhs, rhs, sizes = saved
    options, (x, weights, y) = _for_gradients(options, lhs, rhs, cotangent)
    of_rhs = _by_depth(*((y, x) if is_k_major else (x, y)), sizes, options)
    return _by_rows(y, weights, sizes, not is_k_major, options).astype(lhs.dtype), of_rhs.astype(rhs.dtype), None


def _depth_backward(options: Options, saved: Any, cotangent: jax.Array) -> Any:
    x, y, sizes = saved
    return _by_rows(y, cotangent, sizes, True, options), _by_rows(x, cotangent, sizes, False, options), None


_by_rows.defvjp(lambda *arguments: (_by_rows(*arguments), arguments[:3]), _rows_backward)
_by_depth.defvjp(lambda *arguments: (_by_depth(*arguments), arguments[:3]), _depth_backward)
