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
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    """Multiplies two matrices on the GPU if there is one, and otherwise in the simulator."""
    gpu, workload = devices.gpu_in_use(), WORKLOADS["matmul"]
    side = _GPU_SIDE if gpu else _SIMULATOR_SIDE
    target = mgpu.current_target()
    dtype = "bfloat16" if "bf16" in target.features else "float16"  # Whichever its tensor cores take.
    case = workload.build((side,) * 3, dtype)
    a, b = bench.random_inputs(case)
    where = gpu.device_kind if gpu else "the simulator, as JAX has no GPU"
    print(f"mgpu.ops.matmul, {side}x{side}x{side} in {dtype}, built for {target.name}, on {where}")

    start = time.perf_counter()
    product = case.ours(a, b).block_until_ready()
    print(f"first call   {time.perf_counter() - start:.2f} s, compilation included")
    error = float(bench.relative_error(product, jnp.matmul(a, b, preferred_element_type=jnp.float32)))
    rounding = f"{dtype} rounds by up to {float(jnp.finfo(dtype).eps) / 2:.1e}"
    print(f"error        {error:.1e} of the largest value, against jnp.matmul ({rounding})")
    if not error <= case.tolerance:
        raise bench.BenchmarkError("The product is wrong. Please report that, with the output of `mgpu doctor`.")

    (kernel,) = mgpu.compile(case.ours, a, b)
    used = kernel.resources
    print(f"resources    {used.registers} registers, {used.spill_bytes} bytes spilled, {used.smem_bytes} bytes shared")
    if gpu:
        ours, peer = bench.compare(workload, case, _ROUNDS).rates(case.work)
        print(f"speed        {ours:.0f} TFLOP/s, beside {peer:.0f} for {workload.peer} ({ours / peer:.2f}x)")
    print("SASS         " + "\n             ".join(_tensor_core_lines(kernel.sass)))
