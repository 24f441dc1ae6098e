"""Times the matmul that is built on `mgpu.gemm` against cuBLAS, with each earlier target's PTX on this GPU."""

import argparse

import jax
import jax.numpy as jnp
from harness import require_gpu

import mgpu
from mgpu.tools import bench
from mgpu.tools.workloads import WORKLOADS, Case
from mgpu.tools.workloads.matmul import with_cublas

# A target, or None for the GPU's own, the operands' type, and the precision.
ROWS = (
    (None, "float64", None),
    (None, "float32", "highest"),
    ("sm_80", "bfloat16", None),
    ("sm_80", "float32", None),
    ("sm_75", "float16", None),
)


def case_of(side: int, target: str, dtype: str, precision: str | None) -> Case:
    product = jax.jit(lambda a, b: mgpu.ops.matmul(a, b, precision=precision))

    def ours(a: jax.Array, b: jax.Array) -> jax.Array:
        with mgpu.target(target):
            return product(a, b)

    peer = with_cublas(lambda a, b: jnp.matmul(a, b, precision=precision))
    return Case((jax.ShapeDtypeStruct((side, side), dtype),) * 2, ours, peer, 2 * side**3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", type=int, nargs="*", default=[4096])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    require_gpu()
    jax.config.update("jax_enable_x64", True)
    for side in options.sides:
        for target, dtype, precision in ROWS:
            target = target or mgpu.current_target().name
            case = case_of(side, target, dtype, precision)
            times = bench.compare(WORKLOADS["matmul"], case, options.rounds)
            rates = "{:.1f} TFLOP/s, cuBLAS {:.1f}".format(*times.rates(case.work))
            print(f"{side}³ {target} {dtype} {precision or ''}: {rates}, ratio {times.ratio:.2f}")


if __name__ == "__main__":
    main()
