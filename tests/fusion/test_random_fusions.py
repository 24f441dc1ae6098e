"""Random prologues and epilogues around the matmul equal plain JAX."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused_runs import assert_same
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from matmul_runs import BF16, TARGETS, checked, integers

import mgpu

# All are exact on small integers, and most make something other than zero of padding.
UNARY = [jnp.negative, jnp.abs, jax.nn.relu, lambda x: x + 1, lambda x: jnp.floor(x * 0.5), jnp.tril]
BINARY = [jnp.add, jnp.subtract, jnp.maximum, lambda x, y: jnp.where(x > y, y, 2), lambda x, y: jnp.sign(x) * y]
sides = st.one_of(st.integers(1, 150), st.integers(1, 18).map(lambda count: 8 * count))


class Program:
    """Draws functions of `arguments`, and the arguments that they need."""

    def __init__(self, data, dtype):
        self.draw, self.dtype, self.arguments = data.draw, dtype, []

    def argument(self, value):
        self.arguments.append(value)
        return operator.itemgetter(len(self.arguments) - 1)

    def starts(self, room):
        """Returns where a slice starts. One that is known only at run time may lie outside, and is then clamped."""
        if self.draw(st.booleans()):
            fixed = [self.draw(st.integers(0, most)) for most in room]
            return lambda _: fixed
        return self.argument([np.int32(self.draw(st.integers(0, most + 2))) for most in room])

    def room(self):
        return [self.draw(st.sampled_from([0, 3, 8])) for _ in range(2)]

    def operand(self, shape, depth):
        kind = self.draw(st.sampled_from(["unary", "binary", "transpose", "slice", "index", "broadcast", "array"]))
        if kind == "array" or not depth:
            return self.argument(integers(*shape, dtype=self.dtype, seed=len(self.arguments)))
        if kind in ("unary", "binary"):
            return self.pointwise(self.operand(shape, depth - 1), shape, kind, depth - 1)
        if kind == "transpose":
            x = self.operand(shape[::-1], depth - 1)
            return lambda args: x(args).T
        if kind == "slice":
            room = self.room()
            x, starts = self.operand(tuple(np.add(shape, room).tolist()), depth - 1), self.starts(room)
            return lambda args: jax.lax.dynamic_slice(x(args), starts(args), shape)
        if kind == "index":
            x, starts = self.operand((3, *shape), 0), self.starts([2])
            return lambda args: jax.lax.dynamic_index_in_dim(x(args), starts(args)[0], keepdims=False)
        x = self.operand(self.draw(st.sampled_from([(shape[0], 1), (shape[1],), ()])), 0)
        return lambda args: jnp.broadcast_to(x(args), shape)

    def pointwise(self, x, shape, kind, depth):
        function = self.draw(st.sampled_from(UNARY if kind == "unary" else BINARY))
        others = [self.operand(shape, depth)] if kind == "binary" else []
        return lambda args: function(x(args), *(other(args) for other in others))

    def epilogue(self, x, shape):
        kind = self.draw(st.sampled_from(["unary", "binary", "transpose", "slice"]))
        if kind == "transpose":
            return (lambda args: x(args).T), shape[::-1]
        if kind == "slice":
            part = tuple(max(1, size - cut) for size, cut in zip(shape, self.room(), strict=True))
            starts = self.starts(np.subtract(shape, part).tolist())
            return (lambda args: jax.lax.dynamic_slice(x(args), starts(args), part)), part
        return self.pointwise(x, shape, kind, 1), shape

    def update(self, x, shape):
        room = self.room()
        whole, starts = self.operand(tuple(np.add(shape, room).tolist()), 0), self.starts(room)
        return lambda args: jax.lax.dynamic_update_slice(whole(args), x(args), starts(args))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("examples", [6, pytest.param(150, marks=pytest.mark.exhaustive)])
def test_a_fused_program_is_one_kernel_that_equals_plain_jax(target, examples):
    @settings(max_examples=examples, deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck)
    @given(st.data(), sides, sides, sides, st.sampled_from([BF16, np.float32]), st.integers(0, 3), st.booleans())
    def check(data, m, n, k, dtype, steps, updates):
        program, shape = Program(data, dtype), (m, n)
        a, b = program.operand((m, k), 2), program.operand((k, n), 2)
        outputs = [lambda args: args[-1]]
        for _ in range(steps):
            output, shape = program.epilogue(outputs[-1], shape)
            outputs.append(output)
        outputs = [*outputs[:-1][:1], program.update(outputs[-1], shape) if updates else outputs[-1]]

        def run(matmul, *args):
            product = matmul(a(args), b(args))
            return [output((*args, product)) for output in outputs]

        fused = jax.jit(mgpu.fuse(functools.partial(run, mgpu.ops.matmul)))
        assert "stays outside" not in mgpu.explain(fused, *program.arguments, target=target)
        # Under jit, XLA merges nested slices, and then clamps their starts too late.
        expected = run(jnp.matmul, *jax.device_put(program.arguments, jax.devices("cpu")[0]))
        assert_same(checked(fused, *program.arguments, target=target), expected)

    check()
