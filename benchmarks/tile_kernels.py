"""The tile kernels of the examples, with no overrides, against cuBLAS, cuDNN or a copy, and against Triton.

Run `mgpu bench file benchmarks/tile_kernels.py`. It needs PyTorch and Triton, and `XLA_PYTHON_CLIENT_PREALLOCATE=false`
to leave them memory.
"""

import dataclasses
import functools
import pathlib
import runpy

import jax
import jax.numpy as jnp

from mgpu.tools import workloads
from mgpu.tools.workloads import Case


def example(name):
    return runpy.run_path(str(next((pathlib.Path(__file__).parents[1] / "examples").glob(f"*_tile_kernel_{name}.py"))))


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def in_triton(name, chosen=lambda *arrays: arrays, **options):
    """Returns one of `triton_peers` as a function of JAX's arrays, which it reads in place."""

    def peer(*arrays):
        import torch
        import triton_peers

        return jnp.from_dlpack(getattr(triton_peers, name)(*map(torch.from_dlpack, chosen(*arrays)), **options))

    return peer


def against(workload, peer):
    """Returns a workload with Triton as its peer. Triton's result must equal mgpu's."""

    def build(*arguments):
        return dataclasses.replace(workload.build(*arguments), peer=peer, reference=None)

    return dataclasses.replace(workload, build=build, peer="Triton", peer_kernels="^triton_")


def like(name, build, dimensions, *shapes):
    """Returns a workload with the peer and the unit of one of the library's."""
    changed = {"dimensions": dimensions, "shapes": shapes, "dtypes": ("bfloat16",), "switches": {}}
    return dataclasses.replace(workloads.WORKLOADS[name], build=lambda shape, _: build(*shape), **changed)


def matmul(*shape):
    ours = jax.jit(functools.partial(example("matmul")["matmul"], activation=lambda x: x))
    return dataclasses.replace(workloads.WORKLOADS["matmul"].build(shape, "bfloat16"), ours=ours)


def attention(*shape, causal=False):
    ours = jax.jit(functools.partial(example("attention")["attention"], is_causal=causal))
    return dataclasses.replace(workloads.WORKLOADS["attention"].build(shape, "bfloat16", causal=causal), ours=ours)


def norm_rope(tokens, heads, size):
    """Only the bytes of `x` and of the result count, which a copy moves too."""
    own, x, angles = example("norm_rope"), bf16(tokens, heads, size), jax.ShapeDtypeStruct((tokens, size // 2), "f4")
    ours, copy = jax.jit(own["norm_rope"]), jax.jit(lambda x, *_: jnp.copy(x))
    return Case((x, bf16(size), angles, angles), ours, copy, 4 * x.size, reference=jax.jit(own["reference"]))


def w4a16(m, n, k):
    @jax.jit
    def prepare(x, normal, scales):
        w = jnp.clip(jnp.round(normal * 7 / 3), -7, 7).astype(jnp.int8)
        return x, w.astype(jnp.int4), scales / 64, w[:, ::2] & 15 | w[:, 1::2] << 4

    own, inputs = example("w4a16"), (bf16(m, k), bf16(n, k), bf16(k // 128, n))
    ours, reference = (jax.jit(lambda *arrays, f=own[name]: f(*arrays[:3])) for name in ("w4a16", "reference"))
    return Case(inputs, ours, reference, 2 * m * n * k, prepare=prepare)


def scan(batch, length, heads, size, state):
    def prepare(x, a, b, c):
        return x, -jax.nn.softplus(a - 3), b, c

    own, logs = example("scan"), jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)
    inputs = (bf16(batch, length, heads, size), logs, *[bf16(batch, length, state)] * 2)
    work = 2 * logs.size * (own["CHUNK"] * (state + size) + 2 * state * size)
    return Case(inputs, jax.jit(own["scan"]), jax.jit(own["reference"]), work, prepare=prepare)


HEADS = "BxLENGTHxHEADSxD", (2, 8192, 16, 128)
WORKLOADS = {
    "matmul": like("matmul", matmul, "MxNxK", (4096,) * 3, (8192,) * 3),
    "attention": like("attention", attention, *HEADS),
    "causal": like("attention", functools.partial(attention, causal=True), *HEADS),
    "norm-rope": like("decoding", norm_rope, "TOKENSxHEADSxD", (32768, 32, 128)),
}
WORKLOADS |= {
    "matmul-triton": against(WORKLOADS["matmul"], in_triton("matmul")),
    "attention-triton": against(WORKLOADS["attention"], in_triton("attention")),
    "causal-triton": against(WORKLOADS["causal"], in_triton("attention", is_causal=True)),
    "norm-rope-triton": against(WORKLOADS["norm-rope"], in_triton("norm_rope")),
    "w4a16-triton": against(
        like("matmul", w4a16, "MxNxK", (16, 28672, 8192), (2048, 8192, 8192)),
        in_triton("w4a16", lambda x, _, scales, pairs: (x, pairs, scales)),
    ),
    "scan-triton": against(like("matmul", scan, "BxLENGTHxHEADSxDxSTATE", (8, 4096, 32, 64, 128)), in_triton("scan")),
}
