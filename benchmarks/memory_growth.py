"""Host and GPU memory over 100,000 launches, and over 1,000 distinct kernels that are compiled, run and dropped."""

import gc
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import mgpu

LAUNCHES, KERNELS, READINGS = 100_000, 1_000, 5
# JAX and mgpu keep the latest few hundred of most things.
WARM_UP_KERNELS = 200
X = jax.ShapeDtypeStruct((8, 32), np.float32)


def adder(amount):
    def body(ctx, x, out, scratch):
        tile, arrived, _ = scratch
        ctx.async_copy(src_ref=x, dst_ref=tile, swizzle=128, barrier=arrived)
        arrived.wait()
        (mgpu.FragmentedArray.load_strided(tile) + float(amount)).store_untiled(out)

    return mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), X, X, (X, mgpu.Barrier(1), mgpu.Workspace((4,), np.int32)))


def own_gpu_bytes():
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = [line.split(",") for line in subprocess.check_output(query, text=True).splitlines()]
    if not (own := [int(mebibytes) for pid, mebibytes in rows if int(pid) == os.getpid()]):
        sys.exit("nvidia-smi does not list this process. In a container, share the host's process ids.")
    return sum(own) << 20


def megabytes():
    """Returns the process's resident memory and its share of the GPU's."""
    gc.collect()
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    used = {"host": pages * os.sysconf("SC_PAGE_SIZE")}
    if jax.default_backend() == "gpu":
        used |= {"GPU": own_gpu_bytes(), "XLA's buffers": jax.devices()[0].memory_stats()["bytes_in_use"]}
    return {name: size / 1e6 for name, size in used.items()}


def watch(what, step, warm_up, count):
    for number in range(warm_up):
        step(-1 - number)
    start = megabytes()
    for number in range(1, count + 1):
        step(number)
        if number % (count // READINGS) == 0:
            growth = ", ".join(f"{name} {size - start[name]:+.1f} MB" for name, size in megabytes().items())
            print(f"after {number:,} {what}: {growth}", flush=True)


if __name__ == "__main__":
    x, add = jnp.zeros(X.shape), adder(1)
    watch("launches", lambda _: add(x).block_until_ready(), 1_000, LAUNCHES)
    watch("kernels", lambda n: np.testing.assert_array_equal(adder(n)(x), n), WARM_UP_KERNELS, KERNELS)
