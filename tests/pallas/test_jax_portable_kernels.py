"""The portable kernels that jax ships, up to 0.11, equal `interpret=True`, with their gradients."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from target_runs import checked, on_target

pytest.importorskip("jax.experimental.pallas.ops.gpu.softmax", reason="This jax ships no portable kernels.")


def shipped(module, name=None):
    return getattr(importlib.import_module(f"jax.experimental.pallas.ops.gpu.{module}"), name or module)


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def with_gradients(function, count):
    """Adds the gradients of the first arguments, for a cotangent that differs everywhere."""

    def run(*arrays, **options):
        result, pull_back = jax.vjp(lambda *own: function(*own, *arrays[count:], **options), *arrays[:count])
        return result, pull_back(jnp.cos(jnp.arange(result.size)).reshape(result.shape).astype(result.dtype))

    return run


def attention(size, causal, segments=False):
    ids = (jnp.arange(128) // 50)[None] if segments else None
    function = functools.partial(shipped("attention", "mha"), sm_scale=0.1, causal=causal)
    return with_gradients(function, 3), (*normal(*[(1, 128, 2, size)] * 3, dtype=jnp.float16), ids)


def decoding():
    lengths = jnp.array([5, 0]), jnp.array([300, 512])
    arrays = normal((2, 8, 64), *[(2, 512, 2, 64)] * 2, dtype=jnp.float16)
    return functools.partial(shipped("decode_attention", "gqa"), k_splits=2), (*arrays, *lengths)


def paged(quantized):
    q, k, v = normal((2, 8, 64), *[(2, 40, 16, 64)] * 2, dtype=jnp.float16)
    table = jnp.asarray(np.random.default_rng(0).permutation(40)[:32].reshape(2, 16))
    scales = [abs(x) / 30 for x in normal(*[(2, 40, 16)] * 2, dtype=jnp.float16)] * quantized
    k, v = ((x * 30).astype(jnp.int8) if quantized else x for x in (k, v))
    function = functools.partial(shipped("paged_attention"), k_splits=2, pages_per_compute_block=4)
    return function, (q, k, v, table, jnp.array([70, 256]), *scales)


def norm(name, length):
    return with_gradients(shipped(name), 3), normal((2, 9, length), (length,), (length,))


CASES = {
    "attention": lambda: attention(64, causal=True),
    "decode_attention": decoding,
    "paged_attention": lambda: paged(False),
    "layer_norm": lambda: norm("layer_norm", 200),
    "rms_norm": lambda: norm("rms_norm", 256),
    "softmax": lambda: (shipped("softmax"), normal((3, 5, 1000))),
}
MORE = {
    "attention, padded heads": lambda: attention(80, causal=False, segments=True),
    "paged_attention, int8": lambda: paged(True),
    "layer_norm, several steps": lambda: norm("layer_norm", 4500),
}
OTHERS = [(name, target) for name in CASES for target in ("sm_80", "sm_100a")] + [(name, "sm_90a") for name in MORE]


@pytest.mark.parametrize(
    "name, target",
    [*((name, "sm_90a") for name in CASES), *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in OTHERS)],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_equals_the_interpreter(name, target):
    function, arrays = (CASES | MORE)[name]()
    with jax.default_device("cpu"):
        expected = jax.jit(functools.partial(function, interpret=True))(*jax.device_get(arrays))
    with on_target(target):
        results = checked(jax.jit(function), *arrays)
    for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        tolerance = 2e-3 if arrays[0].dtype == np.float16 else 2e-6
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * float(abs(wanted).max()))
