"""Times the configurations that the matmul's cost model ranks highest, beside cuBLAS. It needs a GPU.

Usage: python benchmarks/matmul_configs.py M N K [--transpose-b]
"""

import argparse
import dataclasses
import functools
import statistics

import jax
from harness import require_gpu

from mgpu import ops
from mgpu.tools import bench
from mgpu.tools.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", type=int, nargs=3, help="M, N and K")
    parser.add_argument("--transpose-b", action="store_true")
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    require_gpu()

    workload = WORKLOADS["matmul"]
    case = workload.build(tuple(options.sides), "bfloat16", transpose_b=options.transpose_b)
    print("microseconds  speed over cuBLAS")
    for config in ops.matmul_configs(*case.inputs, transpose_b=options.transpose_b)[: options.count]:
        ours = jax.jit(functools.partial(ops.matmul, transpose_b=options.transpose_b, config=config))
        timed = bench.compare(workload, dataclasses.replace(case, ours=ours), options.rounds)
        print(f"{1e3 * statistics.median(timed.ours):12.1f}  {timed.ratio:17.3f}  {config}")


if __name__ == "__main__":
    main()
