"""A tensor-parallel MLP. As a script, it is one of two processes: `mlp.py <coordinator's address> <rank>`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import AUTO, EXPLICIT, collectives_of, make_mesh

import mgpu

SHAPES = {"x": (32, 64), "scale": (64,), "up": (64, 256), "down": (256, 64)}
SPECS = {"x": P("data"), "scale": P(), "up": P(None, "model"), "down": P("model")}


def mlp(given, join=lambda partial: partial):
    hidden = jax.nn.relu(mgpu.ops.matmul(mgpu.ops.rms_norm(given["x"], given["scale"]), given["up"]))
    return join(mgpu.ops.matmul(hidden, given["down"], out_dtype=jnp.float32))


def with_gradients(function):
    return jax.jit(lambda given: (function(given), jax.grad(lambda given: (function(given) ** 2).sum())(given)))


def check(kinds, by_hand=False):
    """Compares the result and the gradients with those on one device. Partial sums are rounded, so bits differ."""
    rng, mesh = np.random.default_rng(0), make_mesh(kinds)
    given = {name: (rng.standard_normal(shape) / 4).astype(np.float16) for name, shape in SHAPES.items()}
    expected = jax.device_get(with_gradients(mlp)(given))
    placed = {
        name: jax.make_array_from_callback(x.shape, NamedSharding(mesh, SPECS[name]), x.__getitem__)
        for name, x in given.items()
    }
    local = functools.partial(mlp, join=lambda partial: jax.lax.psum(partial, "model"))
    manual = jax.shard_map(local, in_specs=(SPECS,), out_specs=P("data"))
    with jax.set_mesh(mesh):
        compiled = with_gradients(manual if by_hand else mlp).lower(placed).compile()
    assert collectives_of(compiled) == {"all-reduce"}
    for result, whole in zip(jax.tree.leaves(compiled(placed)), jax.tree.leaves(expected), strict=True):
        for shard in result.addressable_shards:
            np.testing.assert_allclose(shard.data, whole[shard.index], rtol=0, atol=2e-3 * np.abs(whole).max())


if __name__ == "__main__":
    address, rank = sys.argv[1:]
    jax.distributed.initialize(address, num_processes=2, process_id=int(rank), coordinator_bind_address=address)
    assert (jax.local_device_count(), jax.device_count()) == (4, 8)
    check((AUTO, AUTO))
    check((EXPLICIT, EXPLICIT))
