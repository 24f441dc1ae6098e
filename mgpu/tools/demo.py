"""`mgpu demo`: the library's matmul, run, checked and shown."""

import argparse
import re
import time

import jax.numpy as jnp

import mgpu
from mgpu.runtime import devices
from mgpu.tools import bench
from mgpu.tools.workloads import WORKLOADS

_GPU_SIDE, _SIMULATOR_SIDE = 4096, 512
_ROUNDS = 10
_SASS_LINES = 8


def _tensor_core_lines(sass: str) -> list[str]:
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", sass)
    first = next(i for i, instruction in enumerate(instructions) if "MMA" in instruction)
    return instructions[max(first - 2, 0) :][:_SASS_LINES]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo takes none."""
    parser.set_defaults(run=lambda options: run())


def run() -> None:
    """Multiplies two matrices on the GPU if there is one, and otherwise in the simulator."""
    gpu, workload = devices.gpu_in_use(), WORKLOADS["matmul"]
    side = _GPU_SIDE if gpu else _SIMULATOR_SIDE
    case = workload.build((side,) * 3, "bfloat16")
    a, b = bench.random_inputs(case)
    where = gpu.device_kind if gpu else "the simulator, as JAX has no GPU"
    print(f"mgpu.ops.matmul, {side}x{side}x{side} in bf16, built for {mgpu.current_target().name}, on {where}")

    start = time.perf_counter()
    product = case.ours(a, b).block_until_ready()
    print(f"first call   {time.perf_counter() - start:.2f} s, compilation included")
    error = float(bench.relative_error(product, jnp.matmul(a, b, preferred_element_type=jnp.float32)))
    print(f"error        {error:.1e} of the largest value, against jnp.matmul (bf16 rounds by up to {2**-8:.1e})")
    if not error <= case.tolerance:
        raise bench.BenchmarkError("The product is wrong.")

    (kernel,) = mgpu.compile(case.ours, a, b)
    used = kernel.resources
    print(f"resources    {used.registers} registers, {used.spill_bytes} bytes spilled, {used.smem_bytes} bytes shared")
    if gpu:
        times = bench.compare(workload, case, _ROUNDS)
        ours, peer = bench.rate(case, times.ours), bench.rate(case, times.peer)
        print(f"speed        {ours:.0f} TFLOP/s, beside {peer:.0f} for {workload.peer} ({ours / peer:.2f}x)")
    print("SASS         " + "\n             ".join(_tensor_core_lines(kernel.sass)))
