"""NumPy's reductions and scans, on inputs for which every order of operations gives the same bits."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np

UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "abssum": np.add,
    "absmax": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def is_float(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


def exact_input(shape, dtype, op, seed=0):
    """Returns integers over their whole range, and floats whose sums and products need no rounding."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < (0.9 if op in ("and", "min", "prod") else 0.1)
    if not is_float(dtype):
        words = rng.integers(0, 1 << 64, (4, *shape), np.uint64)
        # Chosen so that the result depends on every element for as long as it can.
        choices = {"prod": words[0] | 1, "and": np.bitwise_or.reduce(words), "or": np.bitwise_and.reduce(words)}
        return np.asarray(choices.get(op, words[0])).astype(dtype)
    if op == "prod":
        x = rng.choice([-1.0, 1.0], shape)
        x.flat[rng.permutation(x.size)[:6]] *= 2
    elif op.endswith("sum"):
        x = rng.choice([-3.0, -2, -1, 1, 2, 3], shape)
        exact = 1 << (24 if dtype.itemsize == 1 else min(24, ml_dtypes.finfo(dtype).nmant + 1))
        x.flat[rng.permutation(x.size)[min(exact // 3, 80 if dtype.itemsize == 1 else exact) :]] = 0
    else:
        x = rng.standard_normal(shape)
    return np.asarray(x).astype(dtype)


def _prepared(x, op, nan_propagate):
    ufunc = UFUNCS[op] if nan_propagate else {np.maximum: np.fmax, np.minimum: np.fmin}.get(UFUNCS[op], UFUNCS[op])
    wide = x.astype(np.float64) if is_float(x.dtype) else x
    return ufunc, np.abs(wide) if op.startswith("abs") else wide


def reduced(x, op, axis, nan_propagate=True):
    ufunc, wide = _prepared(x, op, nan_propagate)
    return np.asarray(ufunc.reduce(wide, axis, wide.dtype)).astype(x.dtype)


def scanned(x, op, axis, reverse=False):
    ufunc, wide = _prepared(x, op, True)
    flip = (lambda y: np.flip(y, axis)) if reverse else (lambda y: y)
    return flip(ufunc.accumulate(flip(wide), axis, wide.dtype)).astype(x.dtype)


def assert_equal(actual, expected):
    actual = np.asarray(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(*(x.astype(np.float64) if is_float(x.dtype) else x for x in (actual, expected)))
