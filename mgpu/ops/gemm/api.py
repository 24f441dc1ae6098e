"""`matmul`: checks its arguments, and runs the kernels that their shapes need."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mgpu
from mgpu.ops.gemm.config import Problem, choose_config
from mgpu.ops.gemm.hopper import hopper_matmul
from mgpu.ops.padding import padded_length, with_row_length, zeros

_OPERAND_DTYPES = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
_RESULT_DTYPES = (*_OPERAND_DTYPES, np.dtype(jnp.float32))
# TMA's coordinates are signed 32-bit numbers, and the last tile may reach past the edge.
_LONGEST_SIDE = 2**31 - 1024


def matmul(a: Any, b: Any, *, transpose_b: bool = False, out_dtype: Any = None) -> jax.Array:
    """Returns `a @ b`, or `a @ b.T` with `transpose_b`, accumulated in f32.

    The operands are matrices of any size, both bf16 or both f16. The result has their dtype unless `out_dtype`
    asks for bf16, f16 or f32. A matrix whose rows are not a multiple of 16 bytes costs an extra copy.
    """
    return _matmul(a, b, _problem(a, b, bool(transpose_b), out_dtype))


def _problem(a: Any, b: Any, transpose_b: bool, out_dtype: Any) -> Problem:
    for position, operand in enumerate((a, b)):
        if not isinstance(operand, (jax.Array, np.ndarray)):
            raise TypeError(f"matmul requires ndarray arguments, got {type(operand)} at position {position}.")
        if operand.ndim != 2:
            raise ValueError(
                f"matmul input operand {position} must have ndim 2, but it has shape {operand.shape}. Reshape it."
            )
    if a.dtype != b.dtype or a.dtype not in _OPERAND_DTYPES:
        raise TypeError(
            f"matmul requires two bfloat16 or two float16 operands, got {a.dtype} and {b.dtype}. Use .astype()."
        )
    out_dtype = np.dtype(a.dtype if out_dtype is None else out_dtype)
    if out_dtype not in _RESULT_DTYPES:
        raise TypeError(f"matmul's out_dtype must be bfloat16, float16 or float32, got {out_dtype}.")
    (m, k), (depth, n) = a.shape, b.shape[::-1] if transpose_b else b.shape
    if k != depth:
        hint = f" Did you mean transpose_b={not transpose_b}?" if k == n else ""
        raise TypeError(
            f"matmul requires contracting dimensions to have the same shape, got ({k},) and ({depth},), "
            f"from operands of shapes {a.shape} and {b.shape}.{hint}"
        )
    if max(m, n, k) > _LONGEST_SIDE:
        raise ValueError(f"matmul takes sides of up to {_LONGEST_SIDE:,}, got {a.shape} and {b.shape}. Split them.")
    return Problem(m, n, k, np.dtype(a.dtype), out_dtype, transpose_b)


@functools.partial(jax.jit, static_argnames="problem")
def _matmul(a: jax.Array, b: jax.Array, problem: Problem) -> jax.Array:
    if problem.m == 0 or problem.n == 0:
        return jnp.empty((problem.m, problem.n), problem.out_dtype)
    if problem.k == 0:
        return zeros((problem.m, problem.n), problem.out_dtype)
    target = mgpu.current_target()
    if "wgmma" not in target.features:
        raise NotImplementedError(
            f"matmul has a kernel only for sm_90a, and the target is {target.name}. Use jnp.matmul on this GPU."
        )
    config = choose_config(problem, target.multiprocessors, target.shared_memory_bytes)
    a, b = (with_row_length(x, padded_length(x.shape[1], x.dtype)) for x in (a, b))
    result = jax.ShapeDtypeStruct((problem.m, padded_length(problem.n, problem.out_dtype)), problem.out_dtype)
    return with_row_length(hopper_matmul(problem, config, (a, b), result)(a, b), problem.n)
