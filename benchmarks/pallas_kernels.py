"""The six portable kernels that jax ships up to 0.11, compiled by mgpu, against the same compiled by Triton.

Run `mgpu bench file benchmarks/pallas_kernels.py`. Each kernel has its default block sizes.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu import attention, decode_attention, layer_norm, paged_attention, rms_norm, softmax

import mgpu
from mgpu.tools.workloads import Case, Workload

PAGE_SIZE = 16


def both_ways(function, shapes, dtype, work, prepare=None):
    inputs = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    arguments = jax.eval_shape(prepare, *inputs) if prepare else inputs
    with mgpu.pallas.install():
        ours = jax.jit(function).lower(*arguments).compile()
    return Case(inputs, ours, jax.jit(function).lower(*arguments).compile(), work, prepare=prepare)


def with_gradients(function):
    return lambda *arrays: jax.vjp(function, *arrays[:-1])[1](arrays[-1])


def mha(shape, dtype, causal=False, gradient=False):
    batch, length, heads, size = shape
    function = functools.partial(attention.mha, segment_ids=None, sm_scale=size**-0.5, causal=causal)
    work = (14 if gradient else 4) * batch * heads * length**2 * size // (1 + causal)
    return both_ways(with_gradients(function) if gradient else function, [shape] * (3 + gradient), dtype, work)


def decoding(shape, dtype):
    batch, keys, heads, kv_heads, size = shape
    cache = batch, keys, kv_heads, size
    return both_ways(decode_attention.gqa, [(batch, heads, size), cache, cache], dtype, 4 * math.prod(cache))


def paged(shape, dtype):
    batch, keys, heads, kv_heads, size = shape
    pages = kv_heads, batch * keys // PAGE_SIZE, PAGE_SIZE, size

    def prepare(*arrays):
        return *arrays, jax.random.permutation(jax.random.key(0), pages[1]).reshape(batch, -1), jnp.full(batch, keys)

    shapes = [(batch, heads, size), pages, pages]
    return both_ways(paged_attention.paged_attention, shapes, dtype, 4 * math.prod(pages), prepare)


def norm(function, shape, dtype, gradient=False):
    shapes = [(1, *shape), shape[1:], shape[1:], *[(1, *shape)] * gradient]
    work = (6 if gradient else 4) * math.prod(shape)
    return both_ways(with_gradients(function) if gradient else function, shapes, dtype, work)


def rows(shape, dtype):
    return both_ways(softmax.softmax, [shape], dtype, 4 * math.prod(shape))


def workload(build, dimensions, *shapes, unit="TB/s"):
    # Triton's kernels have the names that Pallas gave them, and mgpu's start with its own.
    return Workload(build, dimensions, shapes, ("float16",), {}, "Triton", "^(?!mgpu_)", unit)


HEADS = "BxLENGTHxHEADSxD", (4, 4096, 16, 64), (4, 4096, 16, 128)
CACHE = "BxKEYSxHEADSxKVxD", (16, 8192, 32, 8, 128)
ROWS = "ROWSxLENGTH", (32768, 1024), (8192, 8192)
WORKLOADS = {
    "attention": workload(mha, *HEADS, unit="TFLOP/s"),
    "causal": workload(functools.partial(mha, causal=True), *HEADS, unit="TFLOP/s"),
    "decode_attention": workload(decoding, *CACHE),
    "paged_attention": workload(paged, *CACHE),
    "layer_norm": workload(functools.partial(norm, layer_norm.layer_norm), *ROWS),
    "rms_norm": workload(functools.partial(norm, rms_norm.rms_norm), *ROWS),
    "softmax": workload(rows, *ROWS),
}
WORKLOADS |= {
    f"{name}-gradient": dataclasses.replace(own, build=functools.partial(own.build, gradient=True))
    for name, own in WORKLOADS.items()
    if name in ("attention", "causal", "layer_norm", "rms_norm")
}
