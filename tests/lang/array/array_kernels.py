"""Runs a function of FragmentedArrays as a one-block kernel."""

import jax
import numpy as np
import one_kernel
import pytest

import mgpu


def run(body, inputs, out, scratch=(), inout=()):
    """Calls `body(*input refs, *in-out refs, out ref, scratch)`. `out` is an array whose shape and type are wanted."""
    return jax.tree.map(np.asarray, build_block(body, inputs, out, scratch, inout_shape=tuple(inout))(*inputs, *inout))


def build_block(body, inputs, out, scratch=(), threads=128, **options):
    return one_kernel.build(lambda ctx, *refs: body(*refs), inputs, out, scratch, threads=threads, **options)


def run_block(body, inputs, out, scratch=(), threads=128):
    """As `run`, in a block of any size. The simulator must find no hazard."""
    return one_kernel.run(lambda ctx, *refs: body(*refs), inputs, out, scratch, threads=threads)


def target_fixture(*simulated):
    """Returns a fixture that repeats a test for these targets in the simulator, or runs it once on a GPU."""

    @pytest.fixture(params=simulated if jax.default_backend() == "cpu" else [None])
    def each_target(request):
        with mgpu.target(request.param or mgpu.current_target().name):
            yield

    return each_target


def load(ref, like, layout=None, **options):
    signed = mgpu.is_signed(like.dtype)
    if layout is None:
        return mgpu.FragmentedArray.load_strided(ref, is_signed=signed, **options)
    return mgpu.FragmentedArray.load_untiled(ref, layout=layout, is_signed=signed, optimized=False, **options)


def apply(fn, inputs, out, layout=None, scratch=()):
    """Returns `fn(*arrays)` for arrays loaded in `layout`, with the scratch as a last argument if there is one."""

    def body(*refs):
        arrays = [load(ref, x, layout) for ref, x in zip(refs, inputs, strict=False)]
        fn(*arrays, *(refs[-1:] if scratch != () else ())).store_untiled(refs[-2], optimized=False)

    return run(body, inputs, out, scratch)


def scratch_bytes(count):
    return jax.ShapeDtypeStruct((count,), np.uint8)


def assert_same(actual, expected):
    """Compares values, the signs of zeros and where the NaNs are."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if mgpu.is_signed(expected.dtype) is not None:
        np.testing.assert_array_equal(actual.astype(np.int64), expected.astype(np.int64))
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))
