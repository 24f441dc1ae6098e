"""`scaled_matmul`: checks its arguments, and runs the kernels that their formats need."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mgpu
from mgpu.ops.gemm.api import check_matrices, multiply, problem_of
from mgpu.ops.gemm.config import Problem
from mgpu.ops.gemm.scales import blocked_scales

# The values for each scale, by the types of the two.
_BLOCKS = {
    ("float8_e4m3fn", "float8_e8m0fnu"): 32,
    ("float8_e5m2", "float8_e8m0fnu"): 32,
    ("float4_e2m1fn", "float8_e8m0fnu"): 32,
    ("float4_e2m1fn", "float8_e4m3fn"): 16,
}
_K_UNIT = 32


def scaled_matmul(a: Any, b: Any, a_scales: Any, b_scales: Any, *, out_dtype: Any = jnp.float32) -> jax.Array:
    """Returns `a @ b.T` on Blackwell, where each run of values along K is first multiplied by its scale.

    As in `jax.nn.scaled_matmul`, `a` is `(M, K)`, `b` is `(N, K)`, and the scales are `(M, K / run)` and
    `(N, K / run)`. The formats are mxfp8 (either fp8) and mxfp4, with an e8m0 scale for 32 values, and nvfp4, with an
    e4m3 scale for 16. K is a multiple of 32.
    """
    check_matrices("scaled_matmul", a, b, a_scales, b_scales)
    block = _BLOCKS.get((a.dtype.name, a_scales.dtype.name))
    if block is None or (a.dtype, a_scales.dtype) != (b.dtype, b_scales.dtype):
        raise TypeError(
            f"scaled_matmul requires both operands in one of the formats {', '.join(map(' with '.join, _BLOCKS))}. "
            f"Got {a.dtype} with {a_scales.dtype} and {b.dtype} with {b_scales.dtype}. Use .astype()."
        )
    sizes = problem_of("scaled_matmul", a, b, True, out_dtype)
    if sizes.k % _K_UNIT:
        raise ValueError(f"scaled_matmul requires K to be a multiple of {_K_UNIT}, got {sizes.k}. Pad it with zeros.")
    for name, values, scales in (("a", a, a_scales), ("b", b, b_scales)):
        if scales.shape != (expected := (values.shape[0], sizes.k // block)):
            raise TypeError(
                f"scaled_matmul requires one {scales.dtype} scale for each {block} values, so {name}_scales must "
                f"have shape {expected}, got {scales.shape}."
            )
    problem = dataclasses.replace(sizes, scale_dtype=np.dtype(a_scales.dtype), scale_block=block)
    return _scaled_matmul(a, b, a_scales, b_scales, problem)


@functools.partial(jax.jit, static_argnames="problem")
def _scaled_matmul(a: jax.Array, b: jax.Array, a_scales: jax.Array, b_scales: jax.Array, problem: Problem) -> jax.Array:
    target = mgpu.current_target()
    if "tcgen05" not in target.features:
        raise NotImplementedError(
            f"scaled_matmul needs Blackwell's tensor cores, and the target is {target.name}. To simulate them, use "
            '`with mgpu.target("sm_100a"):` on a CPU.'
        )
    return multiply(problem, lambda: (a, b, blocked_scales(a_scales), blocked_scales(b_scales)))
