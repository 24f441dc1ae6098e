"""Times the configurations that the matmul's cost model ranks highest, beside cuBLAS. It needs a GPU.

Usage: python benchmarks/matmul_configs.py M N K [--transpose-b]
"""

import argparse
import dataclasses
import statistics

import jax
import jax.numpy as jnp

import mgpu
from mgpu.ops.gemm.candidates import candidates
from mgpu.ops.gemm.cost_model import estimated_cycles
from mgpu.ops.gemm.product import Options, dense_product
from mgpu.tools import bench
from mgpu.tools.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", type=int, nargs=3, help="M, N and K")
    parser.add_argument("--transpose-b", action="store_true")
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if jax.default_backend() == "cpu":
        parser.error("JAX found no GPU, and the simulator says nothing of speed.")

    workload = WORKLOADS["matmul"]
    case = workload.build(tuple(options.sides), "bfloat16", transpose_b=options.transpose_b)
    print("model's cycles  microseconds  speed over cuBLAS")
    for rank in range(options.count):
        chosen = []

        def choose(problem, target, rank=rank, chosen=chosen):
            estimates = {config: estimated_cycles(problem, config, target) for config in candidates(problem, target)}
            chosen[:] = sorted(estimates.items(), key=lambda entry: entry[1])[rank]
            return chosen[0]

        def product(a, b, choose=choose):
            return dense_product(
                a, b if options.transpose_b else b.T, options=Options(jnp.dtype(a.dtype), choose=choose)
            )

        timed = bench.compare(workload, dataclasses.replace(case, ours=jax.jit(mgpu.fuse(product))), options.rounds)
        microseconds, speedup = 1e3 * statistics.median(timed.ours), statistics.median(timed.speedups)
        print(f"{chosen[1]:14,.0f}  {microseconds:12.1f}  {speedup:17.3f}  {chosen[0]}")


if __name__ == "__main__":
    main()
