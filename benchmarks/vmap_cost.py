"""A TMA copy under `jax.vmap`, against the same blocks with the batch written into the kernel by hand."""

import functools
import math
import statistics

import jax
import numpy as np
from harness import in_turns, require_gpu

import mgpu

BATCH, TILES, ROUNDS = 64, 128, 9
# An element's shape, and its tile's: 16 KB. The second leaves a tensor map no axis for the batch.
SHAPES = {
    "2 dimensions": ((TILES * 64, 128), (64, 64)),
    "5 dimensions": ((TILES * 2, 3, 3, 9, 80), (2, 2, 2, 8, 64)),
}


def copier(shape, tile):
    """Each block copies one tile. They lie along the first axis, so a batch is only more of that axis."""

    def body(ctx, x, out, scratch):
        buffer, arrived = scratch
        part = (mgpu.ds(mgpu.block_idx() * tile[0], tile[0]), *(slice(0, size) for size in tile[1:]))
        ctx.async_copy(src_ref=x, dst_ref=buffer, gmem_slice=part, barrier=arrived)
        arrived.wait()
        ctx.async_copy(src_ref=buffer, dst_ref=out, gmem_slice=part)

    x, buffer = (jax.ShapeDtypeStruct(sizes, np.float32) for sizes in (shape, tile))
    return mgpu.as_gpu_kernel(body, (shape[0] // tile[0], 1, 1), (32, 1, 1), x, x, (buffer, mgpu.Barrier(1)))


def microseconds(function, x):
    return mgpu.profiler.measure(function)(x)[1] * 1e3


def compare(shape, tile):
    """Returns the microseconds under vmap and by hand, once both copies are right."""
    x = jax.numpy.arange(BATCH * math.prod(shape), dtype=np.float32).reshape(BATCH, *shape)
    flat = x.reshape(-1, *shape[1:])
    sides = {"vmap": (jax.jit(jax.vmap(copier(shape, tile))), x), "by hand": (copier(flat.shape, tile), flat)}
    copied = (slice(None), *(slice(0, size) for size in tile[1:]))
    for function, argument in sides.values():
        assert (function(argument).reshape(flat.shape)[copied] == flat[copied]).all()
    timers = {name: functools.partial(microseconds, *side) for name, side in sides.items()}
    return map(statistics.median, in_turns(timers, ROUNDS).values())


if __name__ == "__main__":
    gpu = require_gpu()
    for name, shapes in SHAPES.items():
        mapped, by_hand = compare(*shapes)
        print(f"{gpu}, {name}: vmap {mapped:.1f} us, by hand {by_hand:.1f} us")
