"""mgpu.ops.reduce against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reduction_oracle import assert_equal, exact_input, reduced
from target_runs import on_target

import mgpu


def check(shape, dtype, op, axis, **options):
    x = exact_input(shape, dtype, op)
    with jax.enable_x64(np.dtype(dtype).itemsize == 8):
        assert_equal(mgpu.ops.reduce(x, op, axis, **options), reduced(x, op, axis))


@pytest.mark.parametrize(
    ("shape", "dtype", "op", "axis"),
    [
        ((37, 1024), "float32", "sum", 1),
        ((5, 1001), "bfloat16", "absmax", -1),
        ((700, 100), "float16", "min", 0),
        ((70001,), "int32", "sum", None),
        ((3000, 3), "uint8", "xor", 0),
        ((4, 6, 5, 8), "int64", "abssum", (1, 3)),
        ((9, 40), "float8_e4m3fn", "max", 1),
        ((33, 7), "bool", "or", 1),
        ((3, 1, 5), "float64", "abssum", 1),
        ((), "float32", "absmax", None),
        ((4, 0), "float32", "prod", 1),
        ((0, 3, 0), "int32", "sum", (0, 2)),
        ((0, 4), "float32", "max", 1),
    ],
)
def test_equals_numpy(shape, dtype, op, axis):
    check(shape, dtype, op, axis)


def test_narrow_floats_are_summed_in_f32():
    assert mgpu.ops.reduce(jnp.ones(1 << 16, jnp.bfloat16), "sum") == 1 << 16


@pytest.mark.parametrize("nan_propagate", [True, False])
def test_nan_rule(nan_propagate):
    x = exact_input((3, 50), "float32", "max")
    x[0, 49], x[1] = np.nan, np.nan
    assert_equal(mgpu.ops.reduce(x, "max", 1, nan_propagate=nan_propagate), reduced(x, "max", 1, nan_propagate))


def test_under_vmap():
    x = exact_input((3, 5, 64), "float32", "sum")
    assert_equal(jax.vmap(lambda y: mgpu.ops.reduce(y, "sum", 0))(x), x.sum(1))


@pytest.mark.parametrize(
    ("op", "plain"),
    [("sum", jnp.sum), ("prod", jnp.prod), ("min", jnp.min), ("absmax", lambda x, a: jnp.abs(x).max(a))],
)
def test_gradients_equal_those_of_jax(op, plain):
    x, weights = np.float32([[1, -4, 2, 4], [0, 3, 2, 0.5], [0, 0, 1, 2]]), np.float32([1, 2, 3])
    ours = jax.grad(lambda x: mgpu.ops.reduce(x, op, 1) @ weights)(x)
    np.testing.assert_array_equal(ours, jax.grad(lambda x: plain(x, 1) @ weights)(x))


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_100a", "sm_120"])
def test_on_other_targets(target):
    with on_target(target):
        check((5, 1000), "bfloat16", "absmax", 1)
        check((40, 24), "bfloat16", "sum", 0)


@pytest.mark.parametrize(
    ("x", "op", "axis", "error", "message"),
    [
        (np.ones(4, np.float32), "mean", 0, ValueError, "one of sum"),
        (np.ones(4, np.float32), "xor", 0, TypeError, "not defined on float32"),
        (np.ones(4, np.float32), "sum", 1, ValueError, "out of bounds"),
        (np.ones((4, 4), np.float32), "sum", (0, 0), ValueError, "repeated"),
        (np.ones((4, 0), np.float32), "max", 1, ValueError, "no value for no elements"),
        (np.ones(4, jnp.int4), "sum", 0, TypeError, "8 bits or more"),
        ([1.0], "sum", 0, TypeError, "must be an array"),
    ],
)
def test_bad_input_is_refused(x, op, axis, error, message):
    with pytest.raises(error, match=message):
        mgpu.ops.reduce(x, op, axis)
