"""`quantized_matmul`: checks its arguments, and picks a kernel and its shape."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import mgpu
from mgpu.ops.gemm.api import matmul
from mgpu.ops.gemm.arguments import check_arrays, check_depths, result_dtype
from mgpu.ops.gemm.candidates import resident_clusters
from mgpu.ops.gemm.copies import has_padded_rows, launch_by_tiles
from mgpu.ops.gemm.problem import BARRIER_BYTES, size_in_bytes
from mgpu.ops.gemm.quantized import QuantizedConfig, QuantizedKernel
from mgpu.ops.gemm.sharding import depth_name, on_shards

_ACTIVATIONS, _WEIGHTS = ("bfloat16", "float16"), ("int8", "int4")
_MOST_STAGES = 16
# The model's constants, in cycles of one multiprocessor.
_WEIGHTS_PER_CYCLE = 40
_PRODUCTS_PER_CYCLE = 2048
_CYCLES_PER_BLOCK = 3000
_CYCLES_TO_JOIN_A_CLUSTER = 1700


def quantized_matmul(x: Any, w: Any, scales: Any, *, out_dtype: Any = None) -> jax.Array:
    """Returns `x @ (w * scales)` for bf16 or f16 `x` of shape `(..., K)`, and int8 or int4 `w` of shape `(K, N)`.

    `scales` is `(groups, N)`: each column has one scale for each of that many equal stretches of K. Scales and scaled
    weights are rounded to the type of `x`, and products are summed in f32.
    """
    check_arrays("quantized_matmul", x)
    check_arrays("quantized_matmul", x, w, scales, ranks=(x.ndim, 2, 2))
    if (
        x.dtype.name not in _ACTIVATIONS
        or w.dtype.name not in _WEIGHTS
        or scales.dtype.itemsize < 2
        or not jnp.issubdtype(scales.dtype, jnp.floating)
    ):
        raise TypeError(
            "quantized_matmul requires bfloat16 or float16 activations, int8 or int4 weights, and floating-point "
            f"scales of at least 16 bits, got {x.dtype}, {w.dtype} and {scales.dtype}. Use .astype()."
        )
    check_depths("quantized_matmul", x, w, x.shape[-1], w.shape[0])
    (k, n), dtype = w.shape, result_dtype("quantized_matmul", x.dtype if out_dtype is None else out_dtype)
    if x.size == 0 or n == 0:
        return jnp.zeros((*x.shape[:-1], n), dtype)
    if scales.shape[1] != n or len(scales) == 0 or k % len(scales):
        raise TypeError(
            f"For weights of shape {w.shape}, scales must have shape (groups, {n}), where groups divides {k}. "
            f"Got {scales.shape}."
        )
    if w.dtype.name == "int4" and n % 2:
        raise ValueError(f"Rows of int4 weights must be whole bytes, and N is {n}. Add a column of zeros.")
    depth = depth_name(dtype)
    return on_shards(_of_rows, f"... {depth}, {depth} n, {depth} n -> ... n")(x, w, scales, out_dtype=dtype)


def _of_rows(x: jax.Array, w: jax.Array, scales: jax.Array, *, out_dtype: Any) -> jax.Array:
    return _multiply(x.reshape(-1, len(w)), w, scales, out_dtype).reshape(*x.shape[:-1], w.shape[1])


@functools.partial(jax.jit, static_argnums=3)
def _multiply(x: jax.Array, w: jax.Array, scales: jax.Array, out_dtype: Any) -> jax.Array:
    target = mgpu.current_target()
    is_direct = "wgmma" in target.features and has_padded_rows(x) and has_padded_rows(w)
    if is_direct and any(candidates(x, w, scales, target)):
        return widening_product(x, w, scales, out_dtype=out_dtype)
    grouped = w.reshape(len(scales), -1, w.shape[1])
    return matmul(x, _dequantized(grouped, scales, dtype=x.dtype).reshape(w.shape), out_dtype=out_dtype)


@mgpu.fusible(lambda w, scales, dtype: jax.ShapeDtypeStruct(w.shape, dtype), plain=(0, 1))
def _dequantized(fusion: mgpu.Fusion, *, dtype: Any) -> Any:
    w, scales = fusion.operands

    def compute(corner: Any, shape: Any, layout: Any) -> mgpu.FragmentedArray:
        row = scales.load((corner[0], corner[2]), shape[1:], layout.reduce((0,))).astype(dtype)
        return w.load(corner, shape, layout).astype(dtype) * row.broadcast_in_dim(shape, (1,), layout)

    return launch_by_tiles(fusion, compute)


@mgpu.fusible(lambda x, w, _, out_dtype, **__: jax.ShapeDtypeStruct((len(x), w.shape[1]), out_dtype), plain=range(3))
def widening_product(
    fusion: mgpu.Fusion, *, out_dtype: Any, choose: Callable[..., QuantizedConfig] | None = None
) -> Any:
    """Runs Hopper's kernel. `choose` overrides the cost model, for tests and sweeps."""
    x, w, scales = fusion.operands
    return QuantizedKernel(x, w, scales, (choose or choose_config)(x, w, scales, mgpu.current_target())).launch(fusion)


def candidates(x: Any, w: Any, scales: Any, target: Any) -> Iterator[QuantizedConfig]:
    """Yields the configurations that fit a GPU and the groups."""
    (m, k), groups = x.shape, scales.shape[0]
    widest = 256 * jax.dtypes.itemsize_bits(w.dtype) // 8
    sizes = {min(most, mgpu.ceil_div(m, 8) * 8) for most in (32, 64, 128, widest)}
    for tokens, across, turns, depth, splits in itertools.product(
        sorted(sizes), (1, 2), (1, 2, 3, 4), (64, 128, 256), (1, 2, 4)
    ):
        kernel = QuantizedKernel(x, w, scales, QuantizedConfig(tokens, across, turns, depth, 1, splits))
        # The accumulator and a step's weights must leave a thread a few dozen other registers.
        registers = kernel.columns * (2 * tokens + depth) // 256
        group = k // groups
        if registers + 36 > min(255, 512 // (across * turns + 1)) or across * turns > 4:
            continue
        if groups > 1 and (group % 16 or (group % depth and depth % group)):
            continue
        free = target.shared_memory_bytes - 4 * BARRIER_BYTES - size_in_bytes(kernel.sums())
        stages = min(_MOST_STAGES, free // size_in_bytes(kernel.slot())) // turns * turns
        if stages >= 2 * turns:
            yield dataclasses.replace(kernel.config, stages=stages)


def estimated_cycles(kernel: QuantizedKernel, target: Any) -> float:
    """Returns a rough time for ranking configurations."""
    config = kernel.config
    waves = mgpu.ceil_div(kernel.grid[0] // config.splits, resident_clusters(config.splits, target.multiprocessors))
    rounds = mgpu.ceil_div(kernel.w.shape[0], config.depth * config.splits * config.turns)
    weights = rounds * config.turns * config.depth * config.across * kernel.columns
    times = sorted((weights / _WEIGHTS_PER_CYCLE, weights * config.tokens / _PRODUCTS_PER_CYCLE))
    # The more warpgroups there are, the better one's widening overlaps another's products.
    busy = times[1] + (times[0] + 150 * rounds * config.turns) / (config.across * config.turns)
    return float(waves * (busy + _CYCLES_PER_BLOCK + (_CYCLES_TO_JOIN_A_CLUSTER if config.splits > 1 else 0)))


def choose_config(x: Any, w: Any, scales: Any, target: Any) -> QuantizedConfig:
    """Returns the configuration that the model expects to be fastest."""
    fitting = candidates(x, w, scales, target)
    return min(fitting, key=lambda config: estimated_cycles(QuantizedKernel(x, w, scales, config), target))
