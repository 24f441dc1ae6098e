"""Times the 1024³ matmul in the simulator, and compares its result with the exact one and with a GPU's."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import mgpu

SIDE = 1024
RUNS = 7


def main() -> None:
    a, b = np.random.default_rng(0).standard_normal((2, SIDE, SIDE)).astype(jnp.bfloat16)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    seconds = []
    with jax.default_device(jax.devices("cpu")[0]):
        for _ in range(1 + RUNS):
            start = time.perf_counter()
            simulated = np.asarray(mgpu.ops.matmul(a, b, out_dtype=np.float32))
            seconds.append(time.perf_counter() - start)
    print(f"simulator: {statistics.median(seconds[1:]):.2f} s a call, after {seconds[0]:.2f} s for the first")
    print(f"largest value {np.abs(exact).max():.0f}; simulator against exact {np.abs(simulated - exact).max():.1e}")
    if jax.default_backend() != "cpu":
        on_gpu = np.asarray(mgpu.ops.matmul(a, b, out_dtype=np.float32))
        for name, other in (("exact", exact), ("simulator", simulated)):
            print(f"GPU against {name} {np.abs(on_gpu - other).max():.1e}")


if __name__ == "__main__":
    main()
