"""The matmul family's benchmarks."""

import functools
import math

import jax
import jax.numpy as jnp

from mgpu import ops
from mgpu.tools.workloads.case import Case, Shape, Workload


def _matmul(shape: Shape, dtype: str, transpose_b: bool = False) -> Case:
    m, n, k = shape
    inputs = tuple(jax.ShapeDtypeStruct(s, jnp.dtype(dtype)) for s in ((m, k), (n, k) if transpose_b else (k, n)))
    # Left to itself, XLA may generate a kernel of its own in place of calling cuBLAS.
    peer = jax.jit(lambda a, b: a @ (b.T if transpose_b else b), compiler_options={"xla_gpu_enable_triton_gemm": False})
    return Case(inputs, jax.jit(functools.partial(ops.matmul, transpose_b=transpose_b)), peer, 2 * math.prod(shape))


WORKLOADS = {
    "matmul": Workload(
        _matmul,
        dimensions="MxNxK",
        shapes=tuple((side,) * 3 for side in (1024, 2048, 4096, 8192)),
        dtypes=("bfloat16", "float16"),
        switches={"transpose_b": "store the second operand as N by K"},
        peer="cuBLAS",
        peer_kernels="nvjet|xmma|cutlass|cublas|gemv|gemmk1|gemmSN|(ampere|hopper)_.*gemm",
    ),
}
