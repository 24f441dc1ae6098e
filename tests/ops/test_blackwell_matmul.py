import functools

import jax
import ml_dtypes
import numpy as np
import pytest
from blackwell_runs import on_blackwell
from matmul_runs import BF16, matmul_with, operands

import mgpu

E8M0, E4M3, FP4 = ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
FORMATS = {"mxfp8": (E4M3, E8M0, 32), "e5m2": (ml_dtypes.float8_e5m2, E8M0, 32), "mxfp4": (FP4, E8M0, 32)}
FORMATS["nvfp4"] = (FP4, E4M3, 16)


@pytest.mark.parametrize(
    "m, n, k, dtype, out_dtype, transpose_b",
    [(1, 1, 1, np.float16, None, False), (100, 136, 600, BF16, np.float32, True), (300, 201, 77, BF16, None, False)],
)
def test_any_shape_equals_numpy(m, n, k, dtype, out_dtype, transpose_b):
    a, b, product = operands(m, n, k, dtype, transpose_b)
    result = on_blackwell(
        lambda: functools.partial(mgpu.ops.matmul, transpose_b=transpose_b, out_dtype=out_dtype), a, b
    )
    np.testing.assert_array_equal(result, product.astype(out_dtype or dtype), strict=True)


@pytest.mark.parametrize("m, transpose_b", [(600, False), (600, True), (128, False)])
def test_a_few_blocks_reuse_every_stage_and_accumulator(m, transpose_b):
    a, b, product = operands(m, 776, 200, BF16, transpose_b)
    matmul = matmul_with(transpose_b=transpose_b, multiprocessors=1 + 3 * (m > 128), stages=3)
    np.testing.assert_array_equal(on_blackwell(lambda: matmul, a, b), product.astype(BF16))


def scaled_operand(rng, rows, k, name):
    dtype, scale_dtype, block = FORMATS[name]
    values, scales = rng.integers(-4, 5, (rows, k)), 2.0 ** rng.integers(-2, 3, (rows, k // block))
    return values.astype(np.float32).astype(dtype), scales.astype(scale_dtype), values * scales.repeat(block, 1)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("m, n, k", [(70, 40, 96), (260, 136, 2336)])
def test_scaled_products_equal_numpy(name, m, n, k):
    rng = np.random.default_rng(0)
    (a, a_scales, exact_a), (b, b_scales, exact_b) = (scaled_operand(rng, rows, k, name) for rows in (m, n))
    result = on_blackwell(lambda: mgpu.ops.scaled_matmul, a, b, a_scales, b_scales)
    np.testing.assert_array_equal(result, exact_a @ exact_b.T)


@pytest.mark.parametrize("target", ["sm_100a", "sm_103a"])
@pytest.mark.filterwarnings("error")
def test_the_large_kernel_compiles_to_the_intended_machine_code(target):
    x = jax.ShapeDtypeStruct((8192, 8192), BF16)
    (kernel,) = mgpu.compile(mgpu.ops.matmul, x, x, target=target)
    assert kernel.resources.spill_bytes == 0
    assert all(name in kernel.sass for name in ("UTCHMMA.2CTA", "UTMALDG", "UTMASTG", "LDTM", "STSM"))


@pytest.mark.parametrize(
    "dtype, k, scales, target, error, message",
    [
        (BF16, 64, 2, "sm_100a", TypeError, "one of the formats"),
        (E4M3, 64, 4, "sm_100a", TypeError, r"a_scales must have shape \(8, 2\)"),
        (E4M3, 48, 1, "sm_100a", ValueError, "multiple of 32"),
        (E4M3, 64, 2, "sm_90a", NotImplementedError, "needs Blackwell"),
    ],
)
def test_bad_scaled_operands_are_refused(dtype, k, scales, target, error, message):
    x, scale = np.zeros((8, k), dtype), np.ones((8, scales), E8M0)
    with mgpu.target(target), pytest.raises(error, match=message):
        mgpu.ops.scaled_matmul(x, x, scale, scale)
