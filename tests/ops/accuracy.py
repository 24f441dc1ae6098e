"""Random inputs, and the rule that mgpu's errors are at most twice XLA's."""

import jax
import jax.numpy as jnp
import numpy as np

BF16 = np.dtype(jnp.bfloat16)


def normal(*shapes, dtype=BF16, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def assert_as_accurate(actual, plain, *arguments, floor=1e-6):
    """`plain` is run on the arguments, and on them in f32. `floor` is an error that is always allowed, as a share."""
    in_f32 = [x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arguments]
    # Otherwise XLA may skip the roundings that are being compared.
    plain = jax.jit(plain, compiler_options={"xla_allow_excess_precision": False})
    results = (jax.tree.leaves(tree) for tree in (actual, plain(*arguments), plain(*in_f32)))
    for ours, theirs, exact in zip(*results, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs, exact = (np.asarray(x, np.float64) for x in (ours, theirs, exact))
        is_finite = np.isfinite(exact)
        np.testing.assert_array_equal(ours[~is_finite], exact[~is_finite])
        our_error, their_error = (np.abs(x[is_finite] - exact[is_finite]).max(initial=0) for x in (ours, theirs))
        assert our_error <= 2 * their_error + floor * np.abs(exact[is_finite]).max(initial=0)
