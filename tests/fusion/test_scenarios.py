"""The thirteen things that Pallas's fusible matmul is tested to do, each against f64 NumPy and the unfused function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused_runs import as_one_kernel, assert_same, normal, rounding_jit
from matmul_runs import BF16

import mgpu

pytestmark = pytest.mark.parametrize("dtype", [np.float32, BF16], ids=["f32", "bf16"])
ON_GPU = jax.default_backend() != "cpu"
# The sum's length sets its error, so only the other sides shrink in the simulator.
M, N, K = (512, 512, 512) if ON_GPU else (200, 72, 512)
ROWS, OFFSET = 128, np.int32(128 if ON_GPU else 37)
matmul = functools.partial(mgpu.ops.matmul, precision="highest", out_dtype=np.float32)


def arrays(dtype, *shapes):
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def exact(x, y):
    return x.astype(np.float64) @ y.astype(np.float64)


def unfused(fn=None, **_):
    return fn or unfused


def run(program, *args, is_exactly_rounded=True, donated=()):
    """Returns the result of `program(fuse, *args)`, which must be one kernel, and the same without fusion."""
    result = as_one_kernel(functools.partial(program, mgpu.fuse), *args, donated=donated)
    if is_exactly_rounded:
        assert_same(result, rounding_jit(functools.partial(program, unfused))(*args))
    return result


def assert_close(actual, expected, dtype, atol, rtol=0):
    """In bf16 the operands are exact and the sum is f32, but tensor cores truncate where f32 would round."""
    if dtype == BF16:
        atol, rtol = (0.5, 2**-7) if actual.dtype == BF16 else (5e-3, 1e-4)
    np.testing.assert_allclose(actual.astype(np.float64), expected, atol=atol, rtol=rtol)


def test_prologues_and_an_epilogue_read_refs(dtype):
    def program(fuse, x, y, a, b):
        a_ref, b_ref = jax.new_ref(a), jax.new_ref(b)

        def layer(x, y):
            return jnp.maximum(matmul(x + a_ref[...], y + b_ref[...] * 0.5).astype(dtype) + b_ref[: len(x)], 0.0)

        return fuse(layer)(x, y)

    x, y, a, b = arrays(dtype, (M, K), (K, N), (M, K), (K, N))
    expected = np.maximum(exact(x + a, y + b * np.array(0.5, dtype)) + b[:M], 0)
    assert_close(run(program, x, y, a, b), expected, dtype, 5e-5)


def test_a_ref_is_read_and_written_in_place(dtype):
    def program(fuse, x, y, b):
        ref = jax.new_ref(b)

        @fuse
        def layer(x, y):
            ref[...] = jnp.maximum(matmul(x, y).astype(dtype) + ref[...], 0.0)

        layer(x, y)
        return jax.freeze(ref)

    x, y, b = arrays(dtype, (M, K), (K, N), (M, N))
    assert_close(run(program, x, y, b, donated=2), np.maximum(exact(x, y) + b, 0), dtype, 5e-5)


def test_a_prologue_may_not_read_what_the_epilogue_writes(dtype):
    def program(x, y, b):
        x_ref, b_ref = jax.new_ref(x), jax.new_ref(b)

        @mgpu.fuse
        def layer(y):
            x_ref[...] = matmul(x_ref[...].T + b_ref[...], y).astype(dtype)

        layer(y)
        return jax.freeze(b_ref)

    with pytest.raises(ValueError, match=r"test_scenarios.py:\d+: .*does not support"):
        jax.eval_shape(program, *arrays(dtype, *[(K, K)] * 3))


def test_a_write_must_depend_on_the_result(dtype):
    def program(x, y):
        side = jax.new_ref(jnp.empty_like(x))

        @mgpu.fuse
        def layer(x, y):
            side[...] = x * 2.0
            return matmul(x, y)

        return layer(x, y), jax.freeze(side)

    with pytest.raises(ValueError, match=r"test_scenarios.py:\d+: .*must depend on an output"):
        jax.eval_shape(program, *arrays(dtype, (M, K), (K, N)))


def test_a_dynamic_slice_of_an_operand(dtype):
    def program(fuse, x, y, offset):
        return fuse(lambda x, y: matmul(x[jax.ds(offset, ROWS), :], y))(x, y)

    x, y = arrays(dtype, (M, K), (K, N))
    assert_close(run(program, x, y, OFFSET), exact(x[OFFSET:][:ROWS], y), dtype, 1e-5, 1e-5)


def update_rows(epilogues, dtype, tolerance, **options):
    """Writes each epilogue of some rows' product to those rows of a Ref, whose other rows must stay."""

    def program(fuse, x, y, offset, *olds):
        refs, rows = [jax.new_ref(old) for old in olds], jax.ds(offset, ROWS)

        @fuse
        def layer(x, y):
            product = matmul(x[rows, :], y)
            for ref, epilogue in zip(refs, epilogues, strict=True):
                ref[rows, :] = epilogue(jnp, product)

        layer(x, y)
        return [jax.freeze(ref) for ref in refs]

    (x, y), olds = arrays(dtype, (M, K), (K, N)), arrays(np.float32, *[(M, N)] * len(epilogues))
    rows = np.arange(OFFSET, OFFSET + ROWS)
    results = run(program, x, y, OFFSET, *olds, donated=range(3, 3 + len(olds)), **options)
    for result, old, epilogue in zip(results, olds, epilogues, strict=True):
        assert_close(result[rows], epilogue(np, exact(x[rows], y)), dtype, tolerance, tolerance)
        np.testing.assert_array_equal(np.delete(result, rows, 0), np.delete(old, rows, 0))


def test_a_dynamic_update_of_a_ref(dtype):
    update_rows([lambda _, z: z], dtype, 1e-5)


def test_two_uses_of_the_result_meet_in_a_sliced_update(dtype):
    update_rows([lambda xp, z: xp.tanh(z) + xp.sin(z)], dtype, 1e-4, is_exactly_rounded=False)


def test_two_sliced_outputs(dtype):
    update_rows([lambda xp, z: xp.tanh(z), lambda xp, z: xp.sin(z)], dtype, 1e-4, is_exactly_rounded=False)


def test_indexing_away_an_axis_of_twelve_rows(dtype):
    x, y = arrays(dtype, (1, 12, 128), (128, 128))
    result = run(lambda fuse, x, y: fuse(lambda x, y: matmul(x[0, ...], y))(x, y), x, y)
    assert_close(result, exact(x[0], y), dtype, 1e-5, 1e-5)


def write_only(fuse, layer, shape, *args, **kwargs):
    ref = jax.new_ref(jax.lax.empty(shape, np.float32))
    fuse(functools.partial(layer, ref))(*args, **kwargs)
    return jax.freeze(ref)


def test_writing_twelve_rows_under_a_leading_index(dtype):
    def layer(ref, x, y):
        ref[0] = matmul(x, y)

    x, y = arrays(dtype, (12, 128), (128, 128))
    result = run(lambda fuse, x, y: write_only(fuse, layer, (1, 12, 128), x, y), x, y)
    assert_close(result[0], exact(x, y), dtype, 1e-5, 1e-5)


def test_a_ref_that_is_only_written_is_never_loaded(dtype):
    def layer(ref, x, y):
        ref[...] = matmul(x, y)

    def program(fuse, x, y):
        return write_only(fuse, layer, (len(x), y.shape[1]), x, y)

    x, y = arrays(dtype, *([(8192, 8192)] * 2 if ON_GPU else [(M, K), (K, N)]))
    result, sample = run(program, x, y), slice(None, None, 61 if ON_GPU else 1)
    assert_close(result[sample], exact(x[sample], y), dtype, 1e-4, 1e-4)
    kernels = (mgpu.compile(fn, x, y) for fn in (functools.partial(program, mgpu.fuse), mgpu.fuse(matmul)))
    fused, alone = (kernel.ptx for (kernel,) in kernels)
    assert [fused.count(text) for text in (".param", "ld.global")] == [alone.count(x) for x in (".param", "ld.global")]


@pytest.mark.parametrize(
    "static, op", [({"static_argnums": 2}, "relu"), ({"static_argnames": "op"}, "gelu"), ({"static_argnums": (2,)}, "")]
)
def test_static_arguments(dtype, static, op):
    def layer(ref, x, y, op):
        ref[...] = getattr(jax.nn, op)(matmul(x, y)) if op else matmul(x, y)

    def program(fuse, x, y):
        args, kwargs = ((op,), {}) if op == "gelu" else ((), {"op": op})
        return write_only(fuse(**static), layer, (M, N), x, y, *args, **kwargs)

    x, y = arrays(dtype, (M, K), (K, N))
    z = exact(x, y)
    gelu = z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
    result = run(program, x, y, is_exactly_rounded=op != "gelu")
    assert_close(result, {"relu": np.maximum(z, 0), "gelu": gelu, "": z}[op], dtype, 1e-4, 1e-4)


def test_fuse_inside_fuse(dtype):
    def program(fuse, x, y):
        inner = fuse(lambda x, y: matmul(x, y) + 1.0)
        return fuse(lambda x, y: jnp.maximum(inner(x, y), 0.0))(x, y)

    x, y = arrays(dtype, (M, K), (K, N))
    assert_close(run(program, x, y), np.maximum(exact(x, y) + 1, 0), dtype, 5e-5)
