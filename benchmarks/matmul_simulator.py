"""Times the 1024³ matmul in the simulator, and compares its result with the exact one and with a GPU's."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import mgpu

SIDE = 1024
RUNS = 3


def main() -> None:
    a, b = np.random.default_rng(0).standard_normal((2, SIDE, SIDE)).astype(jnp.bfloat16)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    times = []
    with jax.default_device(jax.devices("cpu")[0]):
        for _ in range(1 + RUNS):
            wall, cpu = time.perf_counter(), time.process_time()
            simulated = np.asarray(mgpu.ops.matmul(a, b, out_dtype=np.float32))
            times.append((time.perf_counter() - wall, time.process_time() - cpu))
    wall, cpu = np.median(times[1:], axis=0)  # The first call compiles.
    print(f"simulator: {wall:.2f} s a call, with {cpu:.2f} s of CPU time")
    print(f"largest value {np.abs(exact).max():.0f}; simulator against exact {np.abs(simulated - exact).max():.1e}")
    if jax.default_backend() != "cpu":
        on_gpu = np.asarray(mgpu.ops.matmul(a, b, out_dtype=np.float32))
        for name, other in (("exact", exact), ("simulator", simulated)):
            print(f"GPU against {name} {np.abs(on_gpu - other).max():.1e}")


if __name__ == "__main__":
    main()
