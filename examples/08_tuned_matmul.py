"""The library's matmul, which takes any shape and picks its schedule. `mgpu.fuse` moves plain JAX into it."""

import jax
import jax.numpy as jnp
import numpy as np

import mgpu

matmul = jax.jit(mgpu.ops.matmul)


@mgpu.fuse
def layer(a, b, bias):
    return jax.nn.relu(mgpu.ops.matmul(a, b, out_dtype=np.float32) + bias)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b, bias = (rng.standard_normal(shape).astype(jnp.bfloat16) for shape in ((70, 200), (200, 88), (88,)))
    expected = np.maximum(np.float32(a) @ np.float32(b) + bias, 0)
    np.testing.assert_allclose(layer(a, b, bias), expected, atol=1e-3)
    (kernel,) = mgpu.compile(layer, a, b, bias)
    print(f"The layer is right, and is one kernel of {kernel.resources.registers} registers a thread.")
