"""Each op of the library goes wherever a user's kernel does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small_integers import integers

import mgpu
from mgpu import ops


def halves(*shape, seed=0):
    return integers(*shape, dtype=jnp.bfloat16, seed=seed)


# A function, the shape of the first argument, which is the one that varies, and the other arguments.
OPS = {
    "matmul": (ops.matmul, (24, 64), halves(64, 40)),
    "fused": (mgpu.fuse(lambda a, b: jax.nn.relu(ops.matmul(a, b)) + 1), (24, 64), halves(64, 40)),
    "ragged_dot": (ops.ragged_dot, (24, 64), halves(2, 64, 40), np.int32([5, 19])),
    "quantized_matmul": (ops.quantized_matmul, (8, 128), integers(128, 64, dtype=np.int8), halves(1, 64)),
    "attention": (ops.attention, (1, 40, 2, 64), halves(1, 50, 1, 64), halves(1, 50, 1, 64, seed=1)),
    "paged_attention": (
        *(ops.paged_attention, (1, 2, 64), halves(3, 16, 1, 64), halves(3, 16, 1, 64, seed=1)),
        *(np.int32([[2, 0]]), np.int32([21])),
    ),
    "softmax": (ops.softmax, (3, 50)),
    "rms_norm": (ops.rms_norm, (3, 50), halves(50)),
    "layer_norm": (ops.layer_norm, (3, 50), halves(50), halves(50, seed=1)),
    "cross_entropy": (ops.cross_entropy, (3, 50), np.int32([0, 49, 7])),
    "reduce": (lambda x: ops.reduce(x, "sum", 0), (30, 50)),
}
WITHOUT_GRADIENT = ("quantized_matmul", "paged_attention")


@pytest.mark.parametrize(
    "name", [name if name == "rms_norm" else pytest.param(name, marks=pytest.mark.exhaustive) for name in OPS]
)
def test_vmap_scan_checkpoint_and_export_agree_with_plain_calls(name, monkeypatch):
    monkeypatch.setenv("MGPU_CHECK", "strict")
    op, shape, *rest = OPS[name]

    @jax.jit
    def function(x):
        if name in WITHOUT_GRADIENT:
            return op(x, *rest)
        result, pull_back = jax.vjp(jax.checkpoint(lambda x: op(x, *rest)), x)
        return result, pull_back(jnp.ones_like(result))

    batch = halves(2, *shape)
    expected = jax.tree.map(lambda *results: np.stack(results), *map(function, batch))
    mapped = jax.jit(jax.vmap(function))
    assert len(mgpu.compile(mapped, batch)) == len(mgpu.compile(function, batch[0]))
    stored = jax.export.export(mapped, disabled_checks=mgpu.EXPORT_DISABLED_CHECKS)(batch).serialize()
    for results in (jax.export.deserialize(stored).call(batch), jax.lax.map(function, batch)):
        jax.tree.map(assert_array_equal, results, expected)
