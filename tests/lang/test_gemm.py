"""`mgpu.gemm` on each target: the unit that it picks, and its results."""

import jax
import numpy as np
import pytest
from one_kernel import array, build
from target_runs import on_target

import mgpu

INSTRUCTIONS = {"tcgen05": "tcgen05.mma", "wgmma": "wgmma.mma_async", "mma.sync": "mma.sync.aligned"}


def product_kernel(a, b, shape, **options):
    def twice(ctx, a_ref, b_ref, out, scratch):
        a_tile, b_tile, total = scratch
        total.set(1)
        with mgpu.loop(2):
            a_tile.copy_from(a_ref)
            b_tile.copy_from(b_ref)
            mgpu.gemm(a_tile, b_tile, total)
        total.value.store_untiled(out)

    result = options.get("accumulator") or {"i": np.int32, "u": np.int32}.get(
        a.dtype.kind, max(a.dtype, np.dtype("f4"), key=lambda t: t.itemsize)
    )
    return build(twice, (a, b), array(shape[:2], result), mgpu.GemmScratch(*shape, a.dtype, **options))


TRANSPOSED = {"transpose_a": True, "transpose_b": True}


@pytest.mark.parametrize(
    ("target", "dtype", "shape", "options", "unit"),
    [
        ("sm_75", "float16", (64, 64, 32), {}, "mma.sync"),
        ("sm_75", "float32", (64, 64, 32), {}, "fma"),
        ("sm_75", "float64", (32, 32, 32), {}, "fma"),
        ("sm_75", "bfloat16", (64, 64, 32), {}, "fma"),
        ("sm_75", "int8", (32, 32, 64), {"transpose_b": True}, "mma.sync"),
        ("sm_80", "bfloat16", (32, 64, 32), TRANSPOSED, "mma.sync"),
        ("sm_80", "float64", (32, 16, 16), {}, "mma.sync"),
        ("sm_80", "int16", (5, 7, 3), {}, "fma"),
        ("sm_86", "float8_e4m3fn", (32, 32, 32), {}, "mma.sync"),
        ("sm_89", "float8_e5m2", (32, 32, 32), {"transpose_b": True}, "mma.sync"),
        ("sm_90a", "float16", (64, 64, 32), {"transpose_a": True, "accumulator": np.float16}, "wgmma"),
        ("sm_90a", "uint8", (64, 32, 32), {"transpose_b": True}, "wgmma"),
        ("sm_90a", "float32", (64, 32, 16), {}, "mma.sync"),
        ("sm_90a", "float64", (32, 32, 16), TRANSPOSED, "mma.sync"),
        ("sm_90a", "float32", (64, 32, 8), {"precision": "highest", **TRANSPOSED}, "fma"),
        ("sm_100a", "bfloat16", (128, 64, 32), {}, "tcgen05"),
        ("sm_100a", "int8", (64, 64, 32), {"transpose_b": True}, "tcgen05"),
        ("sm_103a", "int8", (64, 64, 32), {"transpose_b": True}, "mma.sync"),
        ("sm_120", "bfloat16", (64, 32, 32), {}, "mma.sync"),
    ],
)
def test_each_unit_equals_numpy(target, dtype, shape, options, unit, monkeypatch):
    monkeypatch.setenv("MGPU_CHECK", "strict")
    (m, n, k), rng = shape, np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, size).astype(dtype) for size in ((m, k), (k, n)))
    stored = [x.T.copy() if options.get(f"transpose_{name}") else x for name, x in (("a", a), ("b", b))]
    with on_target(target), jax.enable_x64():
        kernel = product_kernel(*stored, shape, **options)
        (compiled,) = mgpu.compile(kernel, *stored)
        np.testing.assert_array_equal(kernel(*stored), 1 + 2 * a.astype(np.float64) @ b.astype(np.float64))
    assert [name for name, text in INSTRUCTIONS.items() if text in compiled.ptx] == [unit] * (unit != "fma")
    assert compiled.cubin


def test_highest_precision_keeps_every_bit_of_f32():
    a, b = np.full((16, 8), 1 + 2**-20, np.float32), np.eye(8, 32, dtype=np.float32)
    np.testing.assert_array_equal(product_kernel(a, b, (16, 32, 8), precision="highest")(a, b), 1 + 2 * a @ b)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: mgpu.GemmScratch(64, 0, 8, np.float16), ValueError, "positive integers"),
        (lambda: mgpu.GemmScratch(64, 64, 8, np.float16, b_dtype=np.float32), TypeError, "not float16 by float32"),
        (lambda: mgpu.GemmScratch(64, 64, 8, np.float32, accumulator=np.int32), TypeError, "accumulates in"),
        (lambda: mgpu.GemmScratch(1024, 1024, 8, np.float16), ValueError, "smaller tiles"),
        (lambda: build(print, scratch=mgpu.GemmScratch(99, 99, 64, np.int16)), ValueError, "too large"),
    ],
)
def test_bad_scratch_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_swapped_operands_are_refused():
    with pytest.raises(ValueError, match="Pass its `a`, then `b`"):
        build(lambda ctx, x: mgpu.gemm(x[1], x[0], x[2]), scratch=mgpu.GemmScratch(64, 64, 64, np.float16))
