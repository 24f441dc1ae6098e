"""A kernel whose configurations go wrong in every way. As a script, it tunes those named: `tuned_kernels.py 128`."""

import sys

import numpy as np
from small_kernels import array, kernel, load

import mgpu

X = np.arange(4096, dtype=np.float32)


def double(x, *, config):
    """`config` is the elements of a block, or the name of a flaw."""
    tile = config if isinstance(config, int) else 512

    def body(ctx, x, out, scratch):
        buffer, arrived, _ = scratch
        part = mgpu.ds(mgpu.block_idx() * tile, tile)
        ctx.async_copy(src_ref=x, dst_ref=buffer, gmem_slice=part, barrier=arrived)
        arrived.wait()
        if config == "never ends":
            with mgpu.loop(1 << 30):
                mgpu.nanosleep(1000)
        if config == "traps":
            mgpu.inline_ptx("trap;")
        (load(buffer) * (2.01 if config == "wrong" else 2.0)).store_untiled(mgpu.memref_slice(out, part))

    arrivals, spare = 2 if config == "deadlocks" else 1, 1 << 20 if config == "too large" else 4
    blocks = len(x) // tile - (config == "skips a tile")
    return kernel(body, x, x, (array(tile), mgpu.Barrier(arrivals), array(spare)), grid=(blocks, 1, 1))(x)


def tuned_double(configs, **options):
    return mgpu.autotune(double, configs=configs, reference=lambda x: 2 * x, **options)


if __name__ == "__main__":
    print(tuned_double([int(x) if x.isdecimal() else x for x in sys.argv[1:]], timeout=2).tune(X).config)
