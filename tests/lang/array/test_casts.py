"""Conversions between element types, against NumPy and ml_dtypes."""

import jax
import ml_dtypes
import numpy as np
import pytest
from array_kernels import apply, assert_same, target_fixture

import mgpu

NARROW = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e3m4", "float4_e2m1fn"]
each_target = target_fixture("sm_75", "sm_80", "sm_90a", "sm_100a")


def padded(values, dtype):
    values = np.asarray(values).astype(dtype).ravel()
    return np.resize(values, mgpu.ceil_div(len(values), 1024) * 1024)


def convert(x, dtype, **options):
    return apply(lambda a: a.astype(np.dtype(dtype), **options), [x], np.zeros(x.shape, dtype))


def every_value(dtype):
    return np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)


def saturated(x, dtype):
    """The documented rule, from ml_dtypes' rounding."""
    largest = float(ml_dtypes.finfo(dtype).max)
    has_nan = np.isnan(every_value(dtype).astype(np.float32)).any()
    return np.clip(x if has_nan else np.where(np.isnan(x), largest, x), -largest, largest).astype(dtype)


@pytest.mark.parametrize("name", NARROW)
def test_narrowing_rounds_to_even_and_saturates(each_target, name):
    exact = np.unique(every_value(name).astype(np.float32))
    exact = exact[np.isfinite(exact)]
    ties = (exact[1:] + exact[:-1]) / 2
    specials = np.float32([np.inf, -np.inf, np.nan, 1e9, -1e9, -0.0, 1e-40])
    x = padded(np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), specials]), "f4")
    assert_same(convert(x, name), saturated(x, name))


@pytest.mark.parametrize("name", [*NARROW, "float8_e8m0fnu"])
def test_widening_is_exact(each_target, name):
    x = padded(every_value(name), name)
    assert_same(convert(x, np.float32), x.astype(np.float32))


def test_e8m0_rounds_in_the_direction_asked():
    x = padded([1, 1.5, 3, 2.0**-127, 2.0**-126 * 0.75, 2.0**127 * 1.5, np.inf, np.nan], np.float32)
    for rounding, powers in (
        (mgpu.Rounding.TO_ZERO, [0, 0, 1, -127, -127, 127, 127, np.nan]),
        (mgpu.Rounding.TO_POSITIVE_INFINITY, [0, 1, 2, -127, -126, 127, 127, np.nan]),
    ):
        result = convert(x, "float8_e8m0fnu", rounding=rounding)
        np.testing.assert_array_equal(result[:8].astype(np.float64), 2.0 ** np.array(powers))


@pytest.mark.parametrize("source", ["int4", "uint4", "int8", "uint8", "int2"])
@pytest.mark.parametrize("target", ["int8", "int32", "float16", "bfloat16", "float32"])
def test_small_integers_extend_by_their_sign(source, target):
    x = np.random.default_rng(0).permutation(padded(np.arange(256), source))
    assert_same(convert(x, target), x.astype(np.int32).astype(target))


def test_nibbles_are_read_low_first():
    packed = padded([0x8F, 0x70], np.uint8)
    x = jax.lax.bitcast_convert_type(packed, ml_dtypes.int4).reshape(-1)
    for dtype in (np.int8, np.float16, ml_dtypes.bfloat16):
        assert convert(x, dtype)[:4].astype(int).tolist() == [-1, -8, 0, 7]


@pytest.mark.parametrize("target", ["int4", "uint4", "int8", "uint16", "int32", "uint32"])
def test_floats_truncate_and_saturate_to_integers(target):
    x = padded([0.9, -0.9, 1.5, -1.5, 7.9, 300, -300, 3e9, -3e9, 1e20, np.inf, -np.inf, np.nan], np.float32)
    info = ml_dtypes.iinfo(target)
    expected = np.clip(np.nan_to_num(np.trunc(x.astype(np.float64))), info.min, info.max).astype(np.int64)
    assert_same(convert(x, target), expected.astype(target))


def test_integers_wrap_when_narrowed_and_test_for_zero_as_bools():
    x = padded(np.arange(-300, 300), np.int32)
    for dtype in ("int4", "uint8", "bool"):
        assert_same(convert(x, dtype), x.astype(dtype))


def test_wide_values_round_once(each_target):
    """Each lies just past a tie of the narrow type, and on that tie once rounded to f32."""
    assert convert(padded([2**30 + 2**22 + 1], np.int32), "bfloat16")[0] == 2**30 + 2**23
    with jax.enable_x64():
        for dtype, step in (("float16", 2**-10), ("bfloat16", 2**-7), ("float8_e4m3fn", 2**-3)):
            assert float(convert(padded([1 + step / 2 + 2**-40], np.float64), dtype)[0]) == 1 + step


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_directed_rounding(each_target, dtype):
    x, step = padded([1.0001, -1.0001, 2.0], np.float32), float(ml_dtypes.finfo(dtype).eps)
    assert convert(x, dtype, rounding=mgpu.Rounding.TO_ZERO)[:3].tolist() == [1, -1, 2]
    assert convert(x, dtype, rounding=mgpu.Rounding.TO_POSITIVE_INFINITY)[:3].tolist() == [1 + step, -1, 2]


def test_an_infinite_fill_saturates_in_a_type_that_has_no_infinity():
    x = padded([1], "float8_e4m3fn")
    assert_same(apply(lambda a: (a > 1).select(a, -np.inf), [x], x), padded([-448], x.dtype))
    with pytest.raises(ValueError, match="whose largest is 448"):
        apply(lambda a: a * 1000, [x], x)
