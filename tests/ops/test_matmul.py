import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mgpu
from mgpu.ops.gemm import config as configs
from mgpu.ops.gemm.hopper import hopper_matmul

BF16 = np.dtype(jnp.bfloat16)


def operands(m, n, k, dtype=BF16, transpose_b=False):
    """Returns small integers, whose products sum exactly in f32, and their product."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (m, k)).astype(np.float32), rng.integers(-4, 5, (k, n)).astype(np.float32)
    return a.astype(dtype), (b.T if transpose_b else b).astype(dtype), a @ b


def checked(fn, *args):
    if jax.default_backend() != "cpu":
        return np.asarray(fn(*args))
    report = mgpu.sim.check(fn, *args, schedules=2)
    assert not report.findings, str(report)
    return np.asarray(report.outputs)


@pytest.mark.parametrize(
    "m, n, k, dtype, out_dtype, transpose_b",
    [
        (128, 128, 511, BF16, None, False),
        (256, 256, 64, np.float16, np.float32, True),
        (200, 136, 600, BF16, np.float16, False),
        (1, 1, 1, np.float16, None, False),
        (67, 301, 77, BF16, np.float32, True),
        (70, 50, 0, BF16, None, False),
        (0, 50, 8, BF16, np.float32, False),
    ],
)
def test_any_shape_equals_numpy(m, n, k, dtype, out_dtype, transpose_b):
    a, b, product = operands(m, n, k, dtype, transpose_b)
    result = checked(lambda a, b: mgpu.ops.matmul(a, b, transpose_b=transpose_b, out_dtype=out_dtype), a, b)
    assert result.dtype == (out_dtype or dtype)
    np.testing.assert_array_equal(result, product.astype(result.dtype))


@pytest.mark.parametrize(
    "tile, cluster, k, out_dtype, transpose_b",
    [
        ((128, 256), (2, 1), 328, BF16, False),
        ((128, 256), (1, 2), 72, BF16, True),
        ((128, 192), (2, 1), 136, np.dtype(np.float32), False),
        ((64, 64), (1, 1), 64, BF16, True),
    ],
)
def test_a_few_blocks_walk_many_ragged_tiles(tile, cluster, k, out_dtype, transpose_b):
    problem = configs.Problem(600, 520, k, BF16, out_dtype, transpose_b)
    fitting = configs.candidates(problem, multiprocessors=4, shared_memory_bytes=227 * 1024)
    config = next(c for c in fitting if (c.tile_m, c.tile_n, c.cluster) == (*tile, cluster))
    a, b, product = operands(600, 520, k, BF16, transpose_b)
    product = product.astype(out_dtype)
    kernel = hopper_matmul(problem, dataclasses.replace(config, band=2), (a, b), product)
    np.testing.assert_array_equal(checked(kernel, a, b), product)


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.filterwarnings("error")
def test_the_large_kernel_compiles_to_the_intended_machine_code(transpose_b):
    x = jax.ShapeDtypeStruct((8192, 8192), BF16)
    (kernel,) = mgpu.compile(lambda a, b: mgpu.ops.matmul(a, b, transpose_b=transpose_b), x, x, target="sm_90a")
    assert kernel.resources.spill_bytes == 0
    assert all(name in kernel.sass for name in ("USETMAXREG", "MULTICAST", "STSM", "UTMASTG"))
    # Serialised code would fence before each multiplication, not before each four.
    assert kernel.sass.count("HGMMA.64x256x16") == 4 * kernel.sass.count("WARPGROUP.ARRIVE")


def test_small_products_are_spread_over_the_gpu():
    config = configs.choose_config(configs.Problem(1024, 1024, 1024, BF16, BF16), 132, 227 * 1024)
    assert 128 <= config.clusters * config.cluster[0] * config.cluster[1] <= 132


@pytest.mark.parametrize(
    "a, b, options, error, message",
    [
        (np.zeros((4, 8), BF16), np.zeros((6, 8), BF16), {}, TypeError, r"\(8,\) and \(6,\).*transpose_b=True"),
        (np.zeros((4, 8), BF16), np.zeros((8, 8), np.float16), {}, TypeError, "got bfloat16 and float16"),
        (np.zeros((8, 8), np.float32), np.zeros((8, 8), np.float32), {}, TypeError, "got float32 and float32"),
        (np.zeros(8, BF16), np.zeros((8, 8), BF16), {}, ValueError, "operand 0 must have ndim 2"),
        (np.zeros((8, 8), BF16), [[1.0]], {}, TypeError, "ndarray arguments"),
        (np.zeros((8, 8), BF16), np.zeros((8, 8), BF16), {"out_dtype": np.int32}, TypeError, "out_dtype must be"),
    ],
)
def test_bad_operands_are_refused(a, b, options, error, message):
    with pytest.raises(error, match=message):
        mgpu.ops.matmul(a, b, **options)


def test_a_target_without_a_kernel_is_refused():
    with mgpu.target("sm_80"), pytest.raises(NotImplementedError, match="Hopper and Blackwell"):
        mgpu.ops.matmul(np.zeros((8, 8), BF16), np.zeros((8, 8), BF16))
