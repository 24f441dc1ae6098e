"""Times every configuration that the matmul's cost model ranks, beside cuBLAS. It needs a GPU.

Usage: python benchmarks/matmul_configs.py M N K [--transpose-b]
"""

import argparse
import dataclasses
import statistics

import jax
import jax.numpy as jnp
import numpy as np

import mgpu
from mgpu.ops.gemm import config as configs
from mgpu.ops.gemm.hopper import hopper_matmul
from mgpu.tools import bench
from mgpu.tools.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", type=int, nargs=3, help="M, N and K. N and K must be multiples of 8")
    parser.add_argument("--transpose-b", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if jax.default_backend() == "cpu":
        parser.error("JAX found no GPU, and the simulator says nothing of speed.")

    (m, n, k), dtype, target = options.sides, np.dtype(jnp.bfloat16), mgpu.current_target()
    problem = configs.Problem(m, n, k, dtype, dtype, options.transpose_b)
    workload = WORKLOADS["matmul"]
    case = workload.build((m, n, k), dtype.name, transpose_b=options.transpose_b)
    fitting = configs.candidates(problem, target.multiprocessors, target.shared_memory_bytes)
    print("model's cycles  microseconds  speed over cuBLAS")
    for config in sorted(fitting, key=lambda config: configs.estimated_cycles(problem, config)):
        kernel = hopper_matmul(problem, config, case.inputs, jax.ShapeDtypeStruct((m, n), dtype))
        timed = bench.compare(workload, dataclasses.replace(case, ours=kernel), options.rounds)
        microseconds, speedup = 1e3 * statistics.median(timed.ours), statistics.median(timed.speedups)
        print(f"{configs.estimated_cycles(problem, config):14,.0f}  {microseconds:12.1f}  {speedup:17.3f}  {config}")


if __name__ == "__main__":
    main()
