"""Random portable kernels equal `interpret=True`. All values are small whole numbers, so the bits must be the same."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from small_integers import integers
from target_runs import checked, on_target

from mgpu import pallas as plgpu


class Kernel:
    """Draws its body anew from the seed each time it is traced.

    The grid has three axes. The output's blocks follow two of them, so the third revisits each.
    """

    def __init__(self, seed):
        self.seed, rng = seed, random.Random(seed)
        self.rows, self.columns = rng.choice((1, 8, 24, 64)), rng.choice((8, 32, 40, 128))
        self.grid, self.axes = [rng.choice((1, 2, 3)) for _ in range(3)], rng.sample(range(3), 2)
        self.dtype = rng.choice((jnp.float32, jnp.float32, jnp.int32))
        whole = [size * self.grid[axis] for size, axis in zip((self.rows, self.columns), self.axes, strict=True)]
        self.block = integers(*whole, seed=seed, dtype=self.dtype)
        self.table, self.ids = integers(200, 300, dtype=self.dtype), np.random.default_rng(seed).permutation(200)
        self.is_batched = rng.random() < 0.2

    def __call__(self, block, table, ids, out):
        self.rng, self.refs = random.Random(self.seed), (block, table, ids)
        self.scalars = [pl.program_id(axis) for axis in range(3)]
        for _ in range(self.rng.randint(1, 3)):
            self.statement(out, 2)

    def scalar(self):
        """From 0 to 7."""
        rng, (*_, ids) = self.rng, self.refs
        x, y = rng.choice(self.scalars), rng.choice(self.scalars)
        return rng.choice(
            [lambda: x, lambda: (3 * x + y) % 8, lambda: ids[x] % 8, lambda: jnp.int32(rng.randrange(8))]
        )()

    def positions(self, count):
        rng, start = self.rng, self.scalar()
        return rng.choice(
            [
                lambda: start + jnp.arange(count),
                lambda: jnp.arange(count) + 8 * start,
                lambda: 150 + start - jnp.arange(count),
                lambda: self.refs[2][pl.ds(start, count)],
            ]
        )()

    def load(self, rows, columns):
        rng, table = self.rng, self.refs[1]
        kind = rng.randrange(5)
        if kind < 2:
            view = table.at[pl.ds(self.scalar() * 8, rows), pl.ds(self.scalar() * rng.choice((1, 16)), columns)]
        elif kind == 2:
            return table[self.positions(rows), pl.ds(rng.randrange(9), columns)]
        elif kind == 3:
            return table[pl.ds(self.scalar(), columns), pl.ds(self.scalar(), rows)].T
        else:
            view = table.at[self.positions(rows)[:, None], self.positions(columns)[None]]
        if rng.random() < 0.5:
            return plgpu.load(view)
        return plgpu.load(view, mask=self.mask(rows, columns), other=rng.choice((0, 2)))

    def mask(self, rows, columns):
        rng = self.rng
        down, across = self.scalar() + jnp.arange(rows)[:, None], jnp.arange(columns)[None]
        # Some limits fall just where a mask becomes always true.
        limit = rng.choice((rows, rows + 1, rows + 2, rows + 7, 5))
        tests = [
            down < limit,
            down <= limit,
            across >= rng.randrange(2),
            across < columns - rng.randrange(2),
            down > across,
        ]
        return jnp.broadcast_to(rng.choice(tests) & rng.choice(tests), (rows, columns))

    def value(self, depth):
        rng, shape = self.rng, (self.rows, self.columns)
        below = functools.partial(self.value, depth - 1)

        def product():
            size, dtype = rng.choice((16, 48)), jnp.int8 if self.dtype == jnp.int32 else jnp.bfloat16
            return plgpu.dot(self.load(self.rows, size).astype(dtype), self.load(size, self.columns).astype(dtype))

        def loop():
            bounds = rng.choice([(0, rng.randrange(4)), (self.scalar() % 2, self.scalar() % 4)])
            return lax.fori_loop(*bounds, lambda i, total: self.with_scalar(i, lambda: total + below()), below())

        leaves = [
            lambda: self.refs[0][...],
            lambda: self.load(*shape),
            lambda: jnp.full(shape, self.scalar(), self.dtype),
        ]
        others = [
            lambda: below() + below(),
            lambda: jnp.maximum(below(), below() * 2 - 1),
            lambda: jnp.where(self.mask(*shape), below(), below()),
            lambda: below() + rng.choice((jnp.sum, jnp.min))(below(), rng.choice((0, 1, None)), keepdims=True) % 5,
            lambda: jnp.cumsum(below(), rng.randrange(2)) % 7,
            lambda: below() + product(),
            lambda: lax.cond(self.scalar() > 1, lambda: below(), lambda: -below()),
            loop,
        ]
        return rng.choice(others if depth > 0 and rng.random() < 0.8 else leaves)()

    def with_scalar(self, scalar, build):
        self.scalars.append(scalar)
        result = build()
        self.scalars.pop()
        return result

    def statement(self, out, depth):
        kind = self.rng.randrange(6 if depth else 4)
        if kind < 2:
            out[...] = out[...] % 64 + self.value(2)
        elif kind == 2:
            plgpu.store(out, self.value(2), mask=self.mask(*out.shape))
        elif kind == 3:
            out[self.scalar() % self.rows] += self.value(1)[0]
        elif kind == 4:
            pl.when(self.scalar() % 2 == 0)(lambda: self.statement(out, depth - 1))
        else:
            lax.fori_loop(
                0, self.scalar() % 3, lambda i, _: self.with_scalar(i, lambda: self.statement(out, depth - 1)), None
            )

    def run(self, block, table, ids, interpret=False):
        spec = pl.BlockSpec((self.rows, self.columns), lambda *point: tuple(point[axis] for axis in self.axes))
        call = pl.pallas_call(
            lambda _, *refs: self(*refs),
            out_shape=block,
            grid=tuple(self.grid),
            in_specs=[spec, spec, pl.BlockSpec(), pl.BlockSpec()],
            out_specs=spec,
            input_output_aliases={0: 0},
            interpret=interpret,
        )
        if self.is_batched:
            return jax.vmap(call, (0, None, None, None))(jnp.stack([block + 1, block]), block, table, ids)
        return call(block + 1, block, table, ids)


@pytest.mark.parametrize("seed", range(200))
@pytest.mark.sampled(40)
@pytest.mark.filterwarnings("ignore::mgpu.PerformanceWarning")
def test_a_random_kernel_equals_the_interpreter(seed):
    kernel = Kernel(seed)
    arrays = kernel.block, kernel.table, kernel.ids.astype(np.int32)
    with jax.default_device("cpu"):
        expected = jax.jit(functools.partial(kernel.run, interpret=True))(*arrays)
    with on_target(("sm_90a", "sm_80", "sm_100a")[seed % 3]):
        np.testing.assert_array_equal(checked(jax.jit(kernel.run), *arrays), expected)
