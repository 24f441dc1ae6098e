"""The kernel library. It is written with mgpu's public names only, so each kernel is also an example."""

from mgpu.ops.gemm.api import matmul
from mgpu.ops.gemm.scaled_api import scaled_matmul
from mgpu.ops.reduction.api import reduce

__all__ = ["matmul", "reduce", "scaled_matmul"]
