"""The first call of a matmul, from Python to its result, in fresh processes: mgpu's beside Mosaic GPU's."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from harness import in_turns, require_gpu

SIDE, ROUNDS = 4096, 3


def mgpu_matmul() -> Callable[..., jax.Array]:
    import mgpu

    return mgpu.ops.matmul


def mosaic_matmul() -> Callable[..., jax.Array]:
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as peer

    config = peer.TuningConfig(tile_m=128, tile_n=128, tile_k=64, max_concurrent_steps=4, epi_tile_n=32)
    return functools.partial(peer.matmul, c=None, config=config)


SIDES = {"mgpu": mgpu_matmul, "Mosaic GPU": mosaic_matmul}


def time_first_call(name: str) -> float:
    """Imports, and the start of JAX's backend, come before the clock."""
    require_gpu()
    matmul = jax.jit(SIDES[name]())
    a = jax.random.normal(jax.random.key(0), (SIDE, SIDE), jnp.bfloat16).block_until_ready()
    start = time.perf_counter()
    matmul(a, a).block_until_ready()
    return time.perf_counter() - start


def in_fresh_process(name: str) -> float:
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryDirectory() as empty_cache:
        cold = environment | {"MGPU_CACHE_DIR": empty_cache}
        run = subprocess.run([sys.executable, __file__, name], env=cold, stdout=subprocess.PIPE, check=False)
    if run.returncode:  # It has said why.
        sys.exit(run.returncode)
    return float(run.stdout)


def main() -> None:
    times = in_turns({name: functools.partial(in_fresh_process, name) for name in SIDES}, ROUNDS)
    print(f"jax {jax.__version__}: first call of a {SIDE}^3 bf16 matmul, median of {ROUNDS} fresh processes")
    for name, seconds in times.items():
        print(f"{name:12} {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(time_first_call(sys.argv[1]))
    else:
        main()
