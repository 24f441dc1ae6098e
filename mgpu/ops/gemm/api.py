"""`matmul`: checks its arguments, and runs the kernels that their shapes need."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mgpu
from mgpu.ops.gemm.blackwell import blackwell_matmul, choose_blackwell_config
from mgpu.ops.gemm.config import Problem, choose_config
from mgpu.ops.gemm.hopper import hopper_matmul
from mgpu.ops.padding import padded_length, with_row_length, zeros

_OPERAND_DTYPES = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
_RESULT_DTYPES = (*_OPERAND_DTYPES, np.dtype(jnp.float32))
# TMA's coordinates are signed 32-bit numbers, and the last tile may reach past the edge.
_LONGEST_SIDE = 2**31 - 1024
_KERNELS = {"wgmma": (choose_config, hopper_matmul), "tcgen05": (choose_blackwell_config, blackwell_matmul)}


def matmul(a: Any, b: Any, *, transpose_b: bool = False, out_dtype: Any = None) -> jax.Array:
    """Returns `a @ b`, or `a @ b.T` with `transpose_b`, accumulated in f32.

    The operands are matrices of any size, both bf16 or both f16. The result has their dtype unless `out_dtype`
    asks for bf16, f16 or f32. A matrix whose rows are not a multiple of 16 bytes costs an extra copy.
    """
    check_matrices("matmul", a, b)
    if a.dtype != b.dtype or a.dtype not in _OPERAND_DTYPES:
        raise TypeError(
            f"matmul requires two bfloat16 or two float16 operands, got {a.dtype} and {b.dtype}. Use .astype()."
        )
    return _matmul(a, b, problem_of("matmul", a, b, bool(transpose_b), out_dtype))


def check_matrices(name: str, *operands: Any) -> None:
    """Refuses an argument that is not a matrix."""
    for position, operand in enumerate(operands):
        if not isinstance(operand, (jax.Array, np.ndarray)):
            raise TypeError(f"{name} requires ndarray arguments, got {type(operand)} at position {position}.")
        if operand.ndim != 2:
            raise ValueError(
                f"{name} input operand {position} must have ndim 2, but it has shape {operand.shape}. Reshape it."
            )


def problem_of(name: str, a: Any, b: Any, transpose_b: bool, out_dtype: Any) -> Problem:
    """Returns the product of two matrices, or refuses their shapes."""
    out_dtype = np.dtype(a.dtype if out_dtype is None else out_dtype)
    if out_dtype not in _RESULT_DTYPES:
        raise TypeError(f"{name}'s out_dtype must be bfloat16, float16 or float32, got {out_dtype}.")
    (m, k), (depth, n) = a.shape, b.shape[::-1] if transpose_b else b.shape
    if k != depth:
        hint = f" Did you mean transpose_b={not transpose_b}?" if name == "matmul" else " Pass b as (N, K)."
        raise TypeError(
            f"{name} requires contracting dimensions to have the same shape, got ({k},) and ({depth},), "
            f"from operands of shapes {a.shape} and {b.shape}.{hint if k == n else ''}"
        )
    if max(m, n, k) > _LONGEST_SIDE:
        raise ValueError(f"{name} takes sides of up to {_LONGEST_SIDE:,}, got {a.shape} and {b.shape}. Split them.")
    return Problem(m, n, k, np.dtype(a.dtype), out_dtype, transpose_b)


@functools.partial(jax.jit, static_argnames="problem")
def _matmul(a: jax.Array, b: jax.Array, problem: Problem) -> jax.Array:
    return multiply(problem, lambda: tuple(with_row_length(x, padded_length(x.shape[1], x.dtype)) for x in (a, b)))


def multiply(problem: Problem, prepare: Callable[[], tuple[jax.Array, ...]]) -> jax.Array:
    """Runs the target's kernel on the operands that `prepare` returns, unless the product is empty."""
    if problem.m == 0 or problem.n == 0:
        return jnp.empty((problem.m, problem.n), problem.out_dtype)
    if problem.k == 0:
        return zeros((problem.m, problem.n), problem.out_dtype)
    target = mgpu.current_target()
    kernels = [kernel for feature, kernel in _KERNELS.items() if feature in target.features]
    if not kernels:
        raise NotImplementedError(
            f"matmul has kernels for Hopper and Blackwell, and the target is {target.name}. Use jnp.matmul on this GPU."
        )
    (choose, build), operands = kernels[0], prepare()
    config = choose(problem, target.multiprocessors, target.shared_memory_bytes)
    result = jax.ShapeDtypeStruct((problem.m, padded_length(problem.n, problem.out_dtype)), problem.out_dtype)
    return with_row_length(build(problem, config, operands, result)(*operands), problem.n)
