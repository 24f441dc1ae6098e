"""Times each of the tutorial's matmuls against cuBLAS."""

import argparse
import dataclasses
import pathlib
import runpy
from collections.abc import Callable
from typing import Any

from harness import require_gpu

from mgpu.tools import bench
from mgpu.tools.workloads import WORKLOADS

STEPS = sorted((pathlib.Path(__file__).parents[1] / "examples").glob("0[4-8]_*_matmul.py"))


def steps() -> dict[str, Callable[..., Any]]:
    return {path.name: runpy.run_path(str(path))["matmul"] for path in STEPS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", type=int, nargs="?", default=4096, help="a multiple of 256")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    require_gpu()
    workload = WORKLOADS["matmul"]
    problem = workload.build((options.side,) * 3, "bfloat16")
    for name, matmul in steps().items():
        case = dataclasses.replace(problem, ours=matmul)
        times = bench.compare(workload, case, options.rounds)
        rates = "{:6.1f} TFLOP/s, cuBLAS {:.1f}".format(*times.rates(case.work))
        print(f"{name:26} {rates}, ratio {times.ratio:.3f}", flush=True)


if __name__ == "__main__":
    main()
