"""`matmul`: checks its arguments, brings them into the kernels' form, and says how to differentiate it."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mgpu
from mgpu.ops.gemm.arguments import check_arrays, check_depths, options_of
from mgpu.ops.gemm.copies import along_k
from mgpu.ops.gemm.problem import SCALE_BLOCK
from mgpu.ops.gemm.product import Options, block_scaled_product, dense_product
from mgpu.ops.gemm.sharding import depth_name, on_shards
from mgpu.ops.gemm.tuning import MatmulConfig, Pinned, Survey

_F32 = np.dtype(np.float32)
# Below this many multiplications, one more launch costs more than any copy saves.
_SMALL_PRODUCT = 512**3


def matmul(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: Any = None,
    precision: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    config: MatmulConfig | None = None,
) -> jax.Array:
    """Returns `a @ b`, with the broadcasting of `jnp.matmul`. `transpose_a` and `transpose_b` swap the last two axes.

    The operands are both bf16, f16, f32, f64, fp8 or int8, of any size. Products are summed in f32, f64 or int32. The
    result has the operands' dtype, or bf16 for fp8 and int32 for int8, unless `out_dtype` says otherwise.

    f32 is multiplied as tf32, unless `precision` is the highest. For fp8, a `precision` above the default keeps the
    whole sum in f32, where Hopper's tensor cores alone keep about 14 bits.

    An 8-bit operand may have a scale: a scalar, or an array laid out as the operand is. Along M or N it has one
    entry, one for each row, or one for each 128. Along K it has one, or for fp8 one for each 128.

    `config` is one of `matmul_configs`, in place of the cost model's choice. Gradients still use the model.
    """
    check_arrays("matmul", a, b)
    options = options_of("matmul", a, b, precision, out_dtype)
    if not isinstance(config, (MatmulConfig, Survey, type(None))):
        raise TypeError(f"matmul's config must be an mgpu.ops.MatmulConfig, as matmul_configs lists, got {config!r}.")
    options = dataclasses.replace(options, choose=Pinned(config) if isinstance(config, MatmulConfig) else config)
    if (a.ndim == 1 and transpose_a) or (b.ndim == 1 and transpose_b):
        raise ValueError(f"matmul cannot transpose a vector, and got shapes {a.shape} and {b.shape}.")
    a_depth, b_depth = a.shape[-2 if transpose_a else -1], b.shape[-1 if transpose_b or b.ndim == 1 else -2]
    hint = f" Did you mean transpose_b={not transpose_b}?" if b.ndim > 1 and a_depth in b.shape[-2:] else ""
    check_depths("matmul", a, b, a_depth, b_depth, hint)
    try:
        np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"Incompatible shapes for matmul arguments: {a.shape} and {b.shape}") from None
    # A vector is a matrix with one row along K.
    k_major = (not transpose_a, bool(transpose_b) or b.ndim == 1)
    matrices = jnp.atleast_2d(a), jnp.atleast_2d(b)
    scales = [_checked_scale(*group) for group in zip("ab", (a_scale, b_scale), matrices, k_major, strict=True)]
    if out_dtype is None and options.out_dtype == np.int32 and (a_scale is not None or b_scale is not None):
        options = dataclasses.replace(options, out_dtype=_F32)
    pairs = list(zip(matrices, scales, strict=True))
    result = on_shards(_of_pairs, _sharding_rule(pairs, k_major, options))(*pairs, k_major=k_major, options=options)
    return result.squeeze([axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])


def matmul_configs(a: Any, b: Any, **options: Any) -> list[MatmulConfig]:
    """Lists what `matmul(a, b, **options)` takes as `config` on the current target, with its own choice first.

    The rest are in the cost model's order. Arrays may be ShapeDtypeStructs. An empty product has none.
    """
    survey: Any = Survey()
    scales = {name: options.pop(name) for name in ("a_scale", "b_scale") if name in options}
    jax.eval_shape(functools.partial(matmul, **options, config=survey), a, b, **scales)
    return list(survey.seen)


def _sharding_rule(pairs: list[Any], k_major: tuple[bool, bool], options: Options) -> str:
    names = {"m": "m", "n": "n", "k": depth_name(options.out_dtype)}
    sides = [(side, "k") if along else ("k", side) for side, along in zip("mn", k_major, strict=True)]
    for (x, scale), dims in zip(pairs, sides, strict=True):
        for dim, size, count in zip(dims, x.shape[-2:], () if scale is None else scale.shape[-2:], strict=False):
            if count not in (1, size) and size % SCALE_BLOCK:  # Equal shards would cut through blocks.
                names[dim] = "_"
    a, b, result = (f"... {names[first]} {names[second]}" for first, second in (*sides, "mn"))
    return f"{a}, {b} -> {result}"


def _of_pairs(*pairs: Any, k_major: tuple[bool, bool], options: Options) -> jax.Array:
    (a, a_scale), (b, b_scale) = pairs
    if a_scale is None and b_scale is None:
        return _differentiable(a, b, k_major, options)
    return _multiply(a, b, k_major, options, a_scale, b_scale)


def _checked_scale(name: str, scale: Any, x: jax.Array, is_k_major: bool) -> jax.Array | None:
    if scale is None:
        return None
    scale = jnp.asarray(scale)
    if x.dtype.itemsize != 1 or not jnp.issubdtype(scale.dtype, jnp.floating):
        raise TypeError(f"matmul takes floating-point scales for 8-bit operands, got {scale.dtype} for {x.dtype}.")
    blocks = [mgpu.ceil_div(size, SCALE_BLOCK) for size in x.shape[-2:]]
    allowed = [{1, size} for size in x.shape[:-2]] + [{1, count} for count in blocks]
    allowed[-2 if is_k_major else -1].add(x.shape[-2 if is_k_major else -1])
    if x.dtype == np.int8:
        allowed[-1 if is_k_major else -2] = {1}
    shape = (1,) * (x.ndim - scale.ndim) + scale.shape
    if len(shape) != x.ndim or any(size not in sizes for size, sizes in zip(shape, allowed, strict=True)):
        options = ", ".join(" or ".join(map(str, sorted(sizes))) for sizes in allowed)
        raise TypeError(f"For {name} of shape {x.shape}, {name}_scale must have shape ({options}), got {scale.shape}.")
    return scale.reshape(shape)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _multiply(
    a: jax.Array, b: jax.Array, k_major: tuple[bool, bool], options: Options, *scales: jax.Array | None
) -> jax.Array:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), (n, _) = (x.shape[-2:][:: 1 if along else -1] for x, along in zip((a, b), k_major, strict=True))
    work = math.prod((*batch, m, n, k))
    if work == 0:
        return jnp.zeros((*batch, m, n), options.out_dtype)
    # The caller of `fuse` was promised one kernel, into which a reshape would keep the neighbours from moving.
    is_free = not mgpu.is_fusing()
    if is_free and a.ndim > 2 and b.ndim == 2 and k_major[0] and not scales:
        return _multiply(a.reshape(-1, k), b, k_major, options).reshape(*batch, m, n)

    @mgpu.fuse
    def product(a: jax.Array, b: jax.Array, *scales: jax.Array | None) -> jax.Array:
        rereads = [work // x.size // 128 if is_free and work > _SMALL_PRODUCT else 0 for x in (a, b)]
        operands = [_with_batch(along_k(*group), batch) for group in zip((a, b), k_major, rereads, strict=True)]
        if not scales:
            return dense_product(*operands, options=options)
        turned = [x if x is None or not along else x.mT for x, along in zip(scales, k_major, strict=True)]
        return _scaled(operands, [x if x is None else x.astype(_F32) for x in turned], options)

    return product(a, b, *scales)


def _with_batch(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(x, (*batch, *x.shape[-2:]))


def _scaled(operands: list[jax.Array], scales: list[Any], options: Options) -> jax.Array:
    """Takes scales as `(..., blocks along K, count)`. Those that a whole row or column shares become the epilogue."""
    (*batch, _, k), sizes = operands[0].shape, [x.shape[-2] for x in operands]
    by_block = [
        x is not None and (x.shape[-2] > 1 or x.shape[-1] not in (1, n)) for x, n in zip(scales, sizes, strict=True)
    ]
    factors = [x if side else x.mT for side, x in enumerate(scales) if x is not None and not by_block[side]]
    wide = dataclasses.replace(options, out_dtype=_F32) if factors else options
    if any(by_block):
        shape = (*batch, mgpu.ceil_div(k, SCALE_BLOCK))
        blocks = [jnp.broadcast_to(x, (*shape, x.shape[-1])) for x, used in zip(scales, by_block, strict=True) if used]
        result = block_scaled_product(*operands, *blocks, options=wide, scaled=tuple(by_block))
    else:
        result = dense_product(*operands, options=wide)
    return functools.reduce(jnp.multiply, factors, result).astype(options.out_dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _differentiable(a: jax.Array, b: jax.Array, k_major: tuple[bool, bool], options: Options) -> jax.Array:
    return _multiply(a, b, k_major, options)


def _forward(a: jax.Array, b: jax.Array, k_major: tuple[bool, bool], options: Options) -> Any:
    return _differentiable(a, b, k_major, options), (a, b)


def _backward(k_major: tuple[bool, bool], options: Options, operands: Any, cotangent: jax.Array) -> Any:
    def gradient(side: int) -> jax.Array:
        x, other, is_k_major = operands[side], operands[1 - side], k_major[side]
        # The tensor cores take one type. fp8's range is too small for a cotangent.
        dtype = jnp.bfloat16 if x.dtype.itemsize == 1 else x.dtype
        factors = [(cotangent.astype(dtype), side == 0), (other.astype(dtype), not k_major[1 - side])]
        (left, left_major), (right, right_major) = factors if is_k_major else factors[::-1]
        if x.ndim == 2 < left.ndim == right.ndim and not (left_major or right_major):
            # The sum over the batch is more of the same contraction.
            left, right = (y.reshape(-1, y.shape[-1]) for y in (left, right))
        is_summed = np.broadcast_shapes(left.shape[:-2], right.shape[:-2]) != x.shape[:-2]
        wanted = dataclasses.replace(options, out_dtype=_F32 if is_summed else np.dtype(dtype), choose=None)
        result = _differentiable(left, right, (left_major, right_major), wanted)
        shape = (1,) * (result.ndim - x.ndim) + x.shape
        axes = [axis for axis, size in enumerate(shape) if size != result.shape[axis]]
        return (result.sum(axes) if axes else result).reshape(x.shape).astype(x.dtype)

    return gradient(0), gradient(1)


_differentiable.defvjp(_forward, _backward)
