"""Each op of the library runs on shards, gathers nothing, and gives what it gives on one device."""

import functools

import jax
import jax.numpy as jnp
import mlp
import numpy as np
import pytest
from meshes import AUTO, EXPLICIT, make_mesh, place, run

import mgpu
from mgpu import ops

KINDS = pytest.mark.parametrize("kinds", [(AUTO, AUTO), (EXPLICIT, EXPLICIT)], ids=str)
D, M = "data", "model"


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def causal(q, k, v, lengths):
    return ops.attention(q, k, v, is_causal=True, key_value_seq_lengths=lengths)


def scaled(a, b, a_scale, b_scale):
    return ops.matmul(a, b, a_scale=a_scale, b_scale=b_scale, out_dtype=np.float32)


def microscaled(*operands):
    with mgpu.target("sm_100a"):
        return ops.scaled_matmul(*operands)


@mgpu.partitioned(rule="m _, _ n, n -> m n")
@mgpu.fuse
def fused(a, b, bias):
    return jax.nn.relu(ops.matmul(a, b) * 2 + bias)


FP8, E8M0 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu
COLUMNS = (normal(64, 64), None, M)
ROWS, VECTOR = (normal(2, 4, 64), D, M), (normal(64),)
QUERY, KEY = (normal(2, 40, 8, 64), D, None, M), (normal(2, 48, 4, 64), D, None, M)
ONE_HEAD, PAGES = (normal(2, 48, 1, 64), D), (normal(4, 16, 4, 64), None, None, M)
LENGTHS = (np.int32([30, 17]), D)

# A function, and each argument followed by the axes that shard it.
DIFFERENTIABLE = {
    "matmul": (ops.matmul, (normal(2, 8, 64), None, D), COLUMNS),
    "batched matmul": (functools.partial(ops.matmul, transpose_a=True), ROWS[:2], (normal(2, 4, 32), D, None, M)),
    "mapped matmul": (jax.vmap(ops.matmul, (0, None)), ROWS[:2], COLUMNS),
    "fused matmul": (fused, (normal(8, 64), D), COLUMNS, (normal(64), M)),
    "ragged_dot": (ops.ragged_dot, (normal(8, 64),), (normal(2, 64, 64), None, None, M), (np.int32([5, 3]),)),
    "softmax": (ops.softmax, ROWS),
    "rms_norm": (ops.rms_norm, ROWS, VECTOR),
    "layer_norm": (ops.layer_norm, ROWS, VECTOR, VECTOR),
    "cross_entropy": (ops.cross_entropy, ROWS, (np.arange(8, dtype=np.int32).reshape(2, 4), D, M)),
    "attention": (causal, QUERY, KEY, KEY, LENGTHS),
    "attention to one head": (ops.attention, (normal(2, 160, 2, 64), D, M), ONE_HEAD, ONE_HEAD),
}
OTHERS = {
    "reduce": (functools.partial(ops.reduce, op="max", axis=2), ROWS),
    "matmul with scales": (
        *(scaled, (normal(8, 256, dtype=FP8), D), (normal(256, 512, dtype=FP8), None, M)),
        *((normal(8, 1, dtype="f"), D), (normal(2, 4, dtype="f"), None, M)),
    ),
    "scaled_matmul": (
        *(microscaled, (normal(8, 64, dtype=FP8), D), (normal(32, 64, dtype=FP8), M)),
        *((abs(normal(8, 2)).astype(E8M0), D), (abs(normal(32, 2)).astype(E8M0), M)),
    ),
    "quantized_matmul": (
        ops.quantized_matmul,
        ROWS[:2],
        (normal(64, 64, dtype="b"), None, M),
        (normal(2, 64), None, M),
    ),
    "paged_attention": (
        *(ops.paged_attention, (normal(2, 8, 64), D, M), PAGES, PAGES),
        *((np.int32([[3, 0], [1, 2]]), D), LENGTHS),
    ),
}


def gradients(function):
    def loss(*args):
        return (function(*args).astype(jnp.float32) ** 2).sum()

    return lambda *args: jax.grad(loss, [i for i, x in enumerate(args) if x.dtype != np.int32])(*args)


def compare(function, arguments, kinds):
    mesh = make_mesh(kinds)
    with jax.set_mesh(mesh):
        results, collectives = run(function, *(place(mesh, *argument) for argument in arguments))
    expected = jax.device_get(jax.jit(function)(*(argument[0] for argument in arguments)))
    for result, whole in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(result, whole, rtol=0, atol=3e-3 * np.abs(whole).max())
    return collectives


def each_op(names, first):
    """Ops take turns with the kinds of axis. The other half of the pairs is exhaustive."""
    cases = [
        pytest.param(name, (kind, kind), marks=[pytest.mark.exhaustive] * ((number + first + turn) % 2))
        for number, name in enumerate(names)
        for turn, kind in enumerate((AUTO, EXPLICIT))
    ]
    return pytest.mark.parametrize("name, kinds", cases, ids=str)


@each_op(DIFFERENTIABLE | OTHERS, first=0)
def test_an_op_needs_no_collective(name, kinds):
    function, *arguments = (DIFFERENTIABLE | OTHERS)[name]
    assert not compare(function, arguments, kinds)


@each_op(DIFFERENTIABLE, first=1)
def test_a_gradient_needs_only_sums(name, kinds):
    function, *arguments = DIFFERENTIABLE[name]
    assert compare(gradients(function), arguments, kinds) <= {"all-reduce"}


def test_a_block_of_scaled_rows_is_not_cut():
    operands = (normal(200, 128, dtype=FP8), D), (normal(128, 16, dtype=FP8),), (np.float32([[1], [4]]), D)
    assert "all-gather" in compare(functools.partial(scaled, b_scale=None), operands, (AUTO, AUTO))


@KINDS
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_tensor_parallel_mlp(kinds, by_hand):
    mlp.check(kinds, by_hand)
