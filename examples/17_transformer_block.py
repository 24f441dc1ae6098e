"""Training a one-block transformer on mgpu.ops, beside the same model in plain JAX.

The model learns to count: each token is the one before plus a stride. It is tiny in the simulator.
"""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np

import mgpu

ON_GPU = jax.default_backend() != "cpu"
BATCH, LENGTH, HEADS, VOCABULARY, STEPS = (8, 512, 8, 1024, 30) if ON_GPU else (1, 48, 1, 64, 3)
HEAD_SIZE = 64
WIDTH = HEADS * HEAD_SIZE
LEARNING_RATE = 0.3


def jax_rms_norm(x, weight):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6) * weight).astype(x.dtype)


def jax_cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits.astype(jnp.float32)), labels[:, None], -1)[:, 0]


MGPU = types.SimpleNamespace(
    linear=mgpu.ops.matmul,
    rms_norm=mgpu.ops.rms_norm,
    attention=mgpu.ops.attention,
    cross_entropy=mgpu.ops.cross_entropy,
)
PLAIN_JAX = types.SimpleNamespace(
    linear=jnp.matmul, rms_norm=jax_rms_norm, attention=jax.nn.dot_product_attention, cross_entropy=jax_cross_entropy
)


def initial_parameters(rng):
    shapes = {"q": (WIDTH, WIDTH), "k": (WIDTH, WIDTH), "v": (WIDTH, WIDTH), "out": (WIDTH, WIDTH)}
    shapes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH), "logits": (WIDTH, VOCABULARY)}
    matrices = {name: rng.standard_normal(shape, np.float32) * shape[0] ** -0.5 for name, shape in shapes.items()}
    norms = {name: np.ones(WIDTH, np.float32) for name in ("attention norm", "mlp norm", "final norm")}
    return {"embedding": rng.standard_normal((VOCABULARY, WIDTH), np.float32), **matrices, **norms}


def loss(ops, parameters, tokens):
    def linear(x, name):
        return ops.linear(x, parameters[name].astype(jnp.bfloat16))

    x = parameters["embedding"][tokens[:, :-1].ravel()].astype(jnp.bfloat16)
    normed = ops.rms_norm(x, parameters["attention norm"])
    q, k, v = (linear(normed, name).reshape(BATCH, LENGTH, HEADS, HEAD_SIZE) for name in "qkv")
    x += linear(ops.attention(q, k, v, is_causal=True).reshape(x.shape), "out")
    x += linear(jax.nn.gelu(linear(ops.rms_norm(x, parameters["mlp norm"]), "up")), "down")
    logits = linear(ops.rms_norm(x, parameters["final norm"]), "logits")
    return ops.cross_entropy(logits, tokens[:, 1:].ravel()).mean()


def train(ops):
    """Returns the loss at each step of gradient descent."""

    @jax.jit
    def step(parameters, tokens):
        value, gradients = jax.value_and_grad(functools.partial(loss, ops))(parameters, tokens)
        return value, jax.tree.map(lambda p, g: p - LEARNING_RATE * g, parameters, gradients)

    rng = np.random.default_rng(0)
    parameters, losses = initial_parameters(rng), []
    for _ in range(STEPS):
        starts = rng.integers(VOCABULARY, size=(BATCH, 1), dtype=np.int32)
        value, parameters = step(parameters, (starts + 3 * np.arange(LENGTH + 1, dtype=np.int32)) % VOCABULARY)
        losses.append(float(value))
    return np.array(losses)


if __name__ == "__main__":
    ours, theirs = train(MGPU), train(PLAIN_JAX)
    for number, pair in enumerate(zip(ours, theirs, strict=True)):
        print("step {:2}: loss {:.4f} with mgpu.ops, {:.4f} in plain JAX".format(number, *pair))
    np.testing.assert_allclose(ours, theirs, rtol=0.01)
    assert ours[-1] < 0.8 * ours[0]
