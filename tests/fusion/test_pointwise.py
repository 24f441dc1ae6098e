"""Each pointwise operation gives inside a kernel what it gives in JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused_runs import as_one_kernel, assert_same, rounding_jit
from jax import lax
from matmul_runs import BF16, E4M3, E5M2

import mgpu

FLOATS = [0, -0.0, 0.3, -0.7, 0.5, 1, -1, 1.5, 2.5, -3.5, 17, -90, 300, 1e4, np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, -3, 5, 7, 8, 31, 32, 33, 100, -100, 127, -128, 12345]
COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min, lambda x, y: jnp.where(x < y, x, y)]
ARITHMETIC = [lax.add, lax.sub, lax.mul, lax.rem, lambda x, y: lax.clamp(y, x, y + y)]


def more(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def unary(*functions):
    return [lambda x, _, function=function: function(x) for function in functions]


EXACT_ON_FLOATS = unary(lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.round, jnp.round, lax.square, jnp.isfinite)
ON_INTEGERS = [lax.div, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.shift_left, lax.shift_right_logical]
ON_INTEGERS += [lax.shift_right_arithmetic, *unary(lax.neg, lax.sign, jnp.abs, lax.bitwise_not, lambda x: x**3)]
ON_INTEGERS += unary(lax.population_count, lax.clz)
APPROXIMATE = [lax.div, lax.pow, lax.atan2, jnp.logaddexp]
APPROXIMATE += unary(lax.exp, lax.expm1, lax.log, lax.log1p, lax.sqrt, lax.rsqrt, lax.cbrt, lax.erf, lax.erfc)
APPROXIMATE += unary(lax.sin, lax.cos, lax.tan, lax.asin, lax.acos, lax.atan, lax.sinh, lax.cosh, lax.tanh, lax.asinh)
APPROXIMATE += unary(lax.acosh, lax.atanh, lax.logistic, lambda x: x**-2, jax.nn.silu, jax.nn.elu)
APPROXIMATE += unary(lambda x: lax.exp2(x.clip(-3, 3)))  # XLA's own is far off for large bf16 values.


@mgpu.fusible(lambda x: x)
def copy_row(fusion):
    def body(ctx, _):
        fusion.result.store(fusion.operands[0].load((0,), (256,), mgpu.WGStridedFragLayout((256,), 2)), (0,))

    return fusion.launch(body, (1, 1, 1), (128, 1, 1), ())


def both_ways(functions, values, dtype):
    """Returns each function of every pair of values: in an epilogue, and by XLA on the CPU."""
    with np.errstate(all="ignore"):
        x, y = np.array(list(itertools.product(values, values))).T.astype(dtype, order="C")

    def every(x, y):
        return [function(x, y) for function in functions]

    fused = as_one_kernel(mgpu.fuse(lambda x, y: every(copy_row(x), y)), x, y)
    return fused, rounding_jit(every)(*jax.device_put((x, y), jax.devices("cpu")[0]))


@pytest.mark.parametrize("dtype", [np.float32, BF16, more(np.float16), E4M3])
def test_exactly_rounded_operations_on_floats(dtype):
    assert_same(*both_ways([*COMPARISONS, *ARITHMETIC, *EXACT_ON_FLOATS], FLOATS, dtype))


@pytest.mark.parametrize("dtype", [np.int32, more(np.uint32), more(np.int8), np.uint16])
def test_operations_on_integers(dtype):
    assert_same(*both_ways([*COMPARISONS, *ARITHMETIC, *ON_INTEGERS], INTEGERS, dtype))


def test_operations_on_bools():
    functions = [*COMPARISONS, jnp.logical_and, jnp.logical_or, jnp.logical_xor, *unary(jnp.logical_not)]
    assert_same(*both_ways(functions, [0, 1] * 8, bool))


@pytest.mark.parametrize("dtype, rtol", [(np.float32, 4e-6), (BF16, 2**-6), more(np.float16, 2**-9)])
def test_approximate_operations(dtype, rtol):
    for number, (actual, expected) in enumerate(zip(*both_ways(APPROXIMATE, FLOATS, dtype), strict=True)):
        tiny = 4 * float(jnp.finfo(dtype).tiny)
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), rtol, tiny, err_msg=f"Function {number}")


@pytest.mark.parametrize(
    "dtype", [np.float32, BF16, E4M3, np.int32, np.uint8, bool, *map(more, (np.float16, E5M2, np.int8))]
)
def test_casts(dtype):
    results = [np.float32, BF16, np.float16, E4M3, E5M2, np.int32, np.uint32, np.int8, np.uint16, bool]
    values = FLOATS if jnp.issubdtype(dtype, jnp.floating) else INTEGERS
    assert_same(*both_ways(unary(*(lambda x, to=to: x.astype(to) for to in results)), values, dtype))
