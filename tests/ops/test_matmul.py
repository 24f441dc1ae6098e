import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from matmul_runs import BF16, E4M3, E5M2, TARGETS, checked, f32, integers, matmul_with, operands, powers_of_two

import mgpu
from mgpu.ops.gemm.heuristics import sm90_configs
from mgpu.ops.gemm.problem import LoadPath, Overlap, Problem

F32 = np.dtype(np.float32)
TYPES = [(BF16, BF16), (np.float16, np.float16), (F32, F32), (E4M3, E4M3), (E5M2, E4M3), (np.int8, np.int8)]
BATCHES = [((), ()), ((), ()), ((2,), (2,)), ((3,), ()), ((2, 1), (2,))]
sides = st.one_of(st.integers(1, 300), st.integers(1, 20).map(lambda count: 16 * count))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("examples", [12, pytest.param(150, marks=pytest.mark.exhaustive)])
def test_any_shape_type_and_transposition_equals_numpy(target, examples):
    @settings(max_examples=examples, deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck)
    @given(sides, sides, sides, st.sampled_from(TYPES), st.sampled_from(BATCHES), *[st.booleans()] * 3)
    def check(m, n, k, dtypes, batches, transpose_a, transpose_b, is_wide):
        a, b = integers(*batches[0], m, k, dtype=dtypes[0]), integers(*batches[1], k, n, dtype=dtypes[1], seed=1)
        options = {"transpose_a": transpose_a, "transpose_b": transpose_b, "out_dtype": F32 if is_wide else None}
        stored = a.mT if transpose_a else a, b.mT if transpose_b else b
        result = checked(functools.partial(mgpu.ops.matmul, **options), *stored, target=target)
        usual = np.int32 if a.dtype == np.int8 else BF16 if a.itemsize == 1 else a.dtype
        np.testing.assert_array_equal(result, (f32(a) @ f32(b)).astype(F32 if is_wide else usual), strict=True)

    check()


@pytest.mark.parametrize(
    "a_shape, b_shape",
    [
        ((128, 511), (511, 128)),
        ((64, 64), (64, 64)),
        ((70, 0), (0, 50)),
        ((0, 8), (8, 50)),
        ((40,), (2, 40, 24)),
        ((9,), (9,)),
    ],
)
def test_odd_strides_short_sums_and_vectors(a_shape, b_shape):
    a, b = integers(*a_shape), integers(*b_shape, seed=1)
    np.testing.assert_array_equal(checked(mgpu.ops.matmul, a, b), (f32(a) @ f32(b)).astype(BF16), strict=True)


@pytest.mark.parametrize("dtype, k", [(BF16, 515), (np.int8, 528)])
def test_large_operands_that_tma_cannot_take_are_copied_first(dtype, k):
    a, b, product = operands(520, 528, k, dtype)
    _, kernel = mgpu.compile(mgpu.ops.matmul, a, b, target="sm_90a")
    assert "ld.global" not in kernel.ptx
    np.testing.assert_array_equal(checked(functools.partial(mgpu.ops.matmul, out_dtype=F32), a, b), product)


@pytest.mark.parametrize(
    "m, k, options",
    [
        (600, 328, {"tile": (128, 256), "cluster": (2, 1)}),
        (600, 72, {"tile": (128, 224), "cluster": (2, 2), "transpose_b": True}),
        (600, 136, {"tile": (192, 96), "cluster": (1, 2), "out_dtype": F32}),
        (600, 64, {"tile": (256, 64), "cluster": (4, 1), "transpose_a": True}),
        (200, 700, {"tile": (128, 128), "splits": 3}),
        (300, 520, {"tile": (256, 128), "cluster": (2, 1), "splits": 2, "multiprocessors": 20, "out_dtype": F32}),
        (13, 2048, {"tile": (64, 64), "splits": 8}),
        (5, 200, {"tile": (64, 160)}),
        (300, 72, {"tile": (128, 176), "cluster": (2, 1), "transpose_b": True}),
    ],
)
def test_each_schedule_walks_ragged_tiles(m, k, options):
    a, b, product = operands(m, 520, k, transpose_b=options.get("transpose_b"))
    a = np.ascontiguousarray(a.T) if options.get("transpose_a") else a
    result = checked(matmul_with(**{"multiprocessors": 5, **options}), a, b, schedules=2)
    np.testing.assert_array_equal(result, product.astype(result.dtype))


@pytest.mark.parametrize(
    "m, config, dtype, out_dtype",
    [
        (160, (160, 128), BF16, BF16),
        (200, (208, 128, 1, 2, 2), BF16, F32),
        (200, (104, 64, 2, 1), E4M3, E4M3),
        (13, (16, 256), F32, F32),
        (100, (112, 192), np.int8, np.int32),
    ],
)
def test_swapped_tiles_fit_rows_that_are_no_multiple_of_64(m, config, dtype, out_dtype):
    options = {"transpose_b": dtype != BF16, "out_dtype": out_dtype, "config": mgpu.ops.MatmulConfig(*config)}
    a, b, product = operands(m, 272, 512, dtype, options["transpose_b"])
    result = checked(functools.partial(mgpu.ops.matmul, **options), a, b, schedules=2)
    np.testing.assert_array_equal(f32(result), f32(product.astype(out_dtype)))


def test_a_swapped_tile_runs_its_epilogue_during_the_next():
    (a, b, product), bias, residual = operands(72, 1024, 192), integers(1024), integers(72, 1024, seed=2)
    matmul = matmul_with(multiprocessors=2, tile=(128, 72), swap_ab=True, overlap_epilogue=True)
    layer = mgpu.fuse(lambda a, b, bias, residual: jnp.maximum(matmul(a, b), bias) + residual)
    assert len(mgpu.compile(layer, a, b, bias, residual)) == 1
    expected = np.maximum(product.astype(BF16), bias) + residual
    np.testing.assert_array_equal(checked(layer, a, b, bias, residual), expected)


@pytest.mark.parametrize("n, out_dtype", [(521, BF16), (522, BF16), (131, F32)])
def test_rows_that_tma_cannot_store_pass_through_shared_memory(n, out_dtype):
    a, b, product = operands(300, n, 72, transpose_b=True)
    matmul = matmul_with(transpose_b=True, out_dtype=out_dtype, multiprocessors=2, tile=(128, 160))
    assert re.search(r"\bld\S*\.shared", mgpu.compile(matmul, a, b)[0].ptx)
    np.testing.assert_array_equal(checked(matmul, a, b, schedules=2), product.astype(out_dtype))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "dtype, a_scale, b_scale",
    [
        (E4M3, (), ()),
        (np.int8, (200, 1), (272,)),
        (E4M3, (200, 3), (3, 3)),
        (E4M3, (2, 3), (3, 272)),
        (E5M2, (200, 1), (3, 1)),
    ],
)
def test_scales_by_tensor_row_and_block(target, dtype, a_scale, b_scale):
    a, b, _ = operands(200, 272, 304, dtype)
    scales = powers_of_two(*a_scale), powers_of_two(*b_scale)

    def scaled(x, scale):
        scale = np.atleast_2d(scale)
        for axis, size in enumerate(x.shape):
            scale = scale if scale.shape[axis] in (1, size) else scale.repeat(128, axis).take(range(size), axis)
        return f32(x) * scale

    def product(a, b, a_scale, b_scale):
        return mgpu.ops.matmul(a, b, a_scale=a_scale, b_scale=b_scale, out_dtype=F32)

    result = checked(product, a, b, *scales, target=target)
    np.testing.assert_array_equal(result, scaled(a, scales[0]) @ scaled(b, scales[1]))


def test_a_precise_fp8_sum_leaves_the_tensor_cores_at_each_step():
    a, b, product = operands(130, 264, 400, E4M3, transpose_b=True)
    precise = matmul_with(transpose_b=True, out_dtype=F32, is_precise=True, tile=(128, 256), multiprocessors=2)
    np.testing.assert_array_equal(checked(precise, a, b), product)
    additions = [
        mgpu.compile(functools.partial(mgpu.ops.matmul, transpose_b=True, precision=level), a, b)[0].ptx.count(
            "add.rn.f32"
        )
        for level in ("default", "high")
    ]
    assert additions[0] < additions[1]


@pytest.mark.parametrize(
    "a_batch, b_batch, transpose_a, transpose_b",
    [((), (), False, False), ((), (), True, True), ((3,), (), False, True), ((2, 1), (3,), True, False)],
)
def test_gradients_equal_those_of_jax(a_batch, b_batch, transpose_a, transpose_b):
    a = integers(*a_batch, *((40, 24) if transpose_a else (24, 40)))
    b = integers(*b_batch, *((56, 40) if transpose_b else (40, 56)))

    def gradients(matmul):
        return jax.grad(lambda a, b: (matmul(a, b) * integers(24, 56, dtype=F32)).sum(), (0, 1))

    ours = checked(
        gradients(functools.partial(mgpu.ops.matmul, transpose_a=transpose_a, transpose_b=transpose_b)), a, b
    )
    exact = gradients(lambda a, b: (a.mT if transpose_a else a) @ (b.mT if transpose_b else b))(f32(a), f32(b))
    for actual, expected in zip(ours, exact, strict=True):
        np.testing.assert_array_equal(actual, np.asarray(expected).astype(BF16), strict=True)


def test_split_sums_of_integers_and_of_a_fused_gated_unit():
    a, b, product = operands(20, 72, 8192, np.int8, transpose_b=True)
    assert mgpu.ops.matmul_configs(a, b, transpose_b=True)[0].splits > 1
    matmul = functools.partial(mgpu.ops.matmul, transpose_b=True)
    gated = mgpu.fuse(lambda a, b, c: matmul(a, b) - 2 * matmul(a, c))
    assert len(mgpu.compile(gated, a, b, b)) == 1
    np.testing.assert_array_equal(checked(gated, a, b, -b), 3 * product)


def test_results_repeat_bit_for_bit_when_k_is_split():
    a, b = (np.random.default_rng(0).standard_normal(shape).astype(BF16) for shape in ((40, 1024), (1024, 64)))
    split = matmul_with(out_dtype=F32, tile=(64, 64), splits=4)
    runs = [mgpu.sim.check(split, a, b, seed=seed).outputs for seed in range(3)]
    assert all(np.array_equal(run, runs[0]) for run in runs)
    np.testing.assert_allclose(runs[0], f32(a) @ f32(b), atol=1e-3)


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.filterwarnings("error")
def test_the_large_kernel_compiles_to_the_intended_machine_code(transpose_b):
    a, b = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((4096, 16384), (4096, 16384)[:: 1 if transpose_b else -1]))
    in_pairs = functools.partial(mgpu.ops.matmul, transpose_b=transpose_b, config=mgpu.ops.MatmulConfig(128, 256, 2))
    (kernel,) = mgpu.compile(in_pairs, a, b, target="sm_90a")
    assert kernel.resources.spill_bytes == 0
    assert all(name in kernel.sass for name in ("USETMAXREG", "MULTICAST", "STSM", "UTMASTG"))
    # Serialised code would fence before each multiplication, not before each four.
    assert kernel.sass.count("HGMMA.64x256x16") == 4 * kernel.sass.count("WARPGROUP.ARRIVE")


@pytest.mark.parametrize("m, n, k", [(1024, 1024, 1024), (16, 14336, 4096), (256, 256, 16384), (1536, 1536, 1536)])
def test_small_skinny_and_long_products_are_spread_over_the_gpu(m, n, k):
    with mgpu.target("sm_90a", multiprocessors=132):
        config = sm90_configs(Problem((), m, n, k, BF16, BF16), mgpu.current_target())[0]
        staged = Problem((), m, n, k, BF16, F32, (LoadPath.STAGED,) * 2, overlap=Overlap.STORES, products=2)
        assert sm90_configs(staged, mgpu.current_target())[0].splits == config.splits
    assert 64 <= np.prod(config.grid) <= 132


@pytest.mark.parametrize("target", [*TARGETS, "sm_80"])
def test_a_listed_configuration_replaces_the_models(target):
    a, b, product = operands(72, 136, 128)
    with mgpu.target(target):
        first, *_, last = mgpu.ops.matmul_configs(a, b)
    default, pinned, other = (functools.partial(mgpu.ops.matmul, config=config) for config in (None, first, last))
    codes = [mgpu.compile(function, a, b, target=target)[0].ptx for function in (default, pinned, other)]
    assert codes[0] == codes[1] != codes[2]
    np.testing.assert_array_equal(checked(other, a, b, target=target), product.astype(BF16))


def test_configurations_are_listed_from_shapes_alone():
    x, scale = jax.ShapeDtypeStruct((256, 256), E4M3), jax.ShapeDtypeStruct((2, 256), F32)
    assert all(config.tile_n <= 128 for config in mgpu.ops.matmul_configs(x, x, b_scale=scale))
    assert mgpu.ops.matmul_configs(jax.ShapeDtypeStruct((0, 256), E4M3), x) == []


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    "a, b, options, error, message",
    [
        (zeros(4, 8), zeros(6, 8), {}, TypeError, r"\(8,\) and \(6,\).*transpose_b=True"),
        (zeros(4, 8), zeros(8, 8, dtype=np.float16), {}, TypeError, "got bfloat16 and float16"),
        (zeros(8, 8, dtype=np.int32), zeros(8, 8, dtype=np.int32), {}, TypeError, "got int32 and int32"),
        (zeros(), zeros(8, 8), {}, ValueError, "operand 0 must have ndim at least 1"),
        (zeros(2, 8, 8), zeros(3, 8, 8), {}, ValueError, "Incompatible shapes"),
        (zeros(8), zeros(8, 8), {"transpose_a": True}, ValueError, "cannot transpose a vector"),
        (zeros(8, 8), [[1.0]], {}, TypeError, "ndarray arguments"),
        (zeros(8, 8), zeros(8, 8), {"out_dtype": np.int32}, TypeError, "out_dtype must be"),
        (zeros(8, 8), zeros(8, 8), {"precision": "best"}, ValueError, "precision must be"),
        (zeros(8, 8), zeros(8, 8), {"config": (64, 64)}, TypeError, "must be an mgpu.ops.MatmulConfig"),
        (zeros(8, 8), zeros(8, 8), {"config": mgpu.ops.MatmulConfig(7, 7)}, ValueError, r"matmul.py:\d+: .*8×8×8"),
        (zeros(8, 8), zeros(8, 8), {"a_scale": 2.0}, TypeError, "scales for 8-bit operands"),
        (*[zeros(256, 256, dtype=E4M3)] * 2, {"a_scale": jnp.ones((256, 4))}, TypeError, r"\(1 or 2 or 256, 1 or 2\)"),
    ],
)
def test_bad_operands_are_refused(a, b, options, error, message):
    with pytest.raises(error, match=message):
        mgpu.ops.matmul(a, b, **options)
