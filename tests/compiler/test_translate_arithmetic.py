import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from raw_kernels import array, elementwise, elementwise_kernel, index, run, shaped_like

import mgpu
from mgpu.ir import types
from mgpu.ir.bindings import arith, ir, memref, vector
from mgpu.ir.bindings import math_dialect as math

FLOATS = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64]
NARROW = [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz, jnp.float8_e3m4, jnp.float4_e2m1fn]


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def truncated_quotient(x, y):
    return np.sign(x) * np.sign(y) * (abs(x) // abs(y))


SIGNED = {
    arith.addi: np.add,
    arith.subi: np.subtract,
    arith.muli: np.multiply,
    arith.andi: np.bitwise_and,
    arith.ori: np.bitwise_or,
    arith.xori: np.bitwise_xor,
    arith.divsi: truncated_quotient,
    arith.remsi: np.fmod,
    arith.floordivsi: np.floor_divide,
    arith.ceildivsi: lambda x, y: -(-x // y),
    arith.maxsi: np.maximum,
    arith.minsi: np.minimum,
    (lambda x, y: math.absi(x)): lambda x, y: abs(x),
    math.ipowi: lambda x, y: np.where(y >= 0, x ** abs(y), np.where(abs(x) == 1, x ** abs(y), 0)),
}
UNSIGNED = {
    arith.divui: np.floor_divide,
    arith.remui: np.remainder,
    arith.ceildivui: lambda x, y: x // y + (x % y != 0),
    arith.maxui: np.maximum,
    arith.minui: np.minimum,
    (lambda x, y: math.ctpop(x)): lambda x, y: np.bitwise_count(x),
    (lambda x, y: arith.mului_extended(x, y)[1]): lambda x, y: x.astype(object) * y.astype(object) >> 8 * x.itemsize,
}


@pytest.mark.parametrize("bits, lanes", [(8, 4), (16, 2), (32, 0), (64, 0)])
@pytest.mark.parametrize("table, kind", [(SIGNED, "int"), (UNSIGNED, "uint")])
def test_integer_arithmetic(table, kind, bits, lanes):
    x, y = np.random.default_rng(0).choice([*range(-9, 0), *range(1, 10), 100, -100], (2, 128)).astype(f"{kind}{bits}")
    expected = [reference(x, y).astype(x.dtype) for reference in table.values()]
    np.testing.assert_array_equal(elementwise(list(table), [x, y], x.dtype, lanes), expected)


UNARY = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc")},
    **{name: getattr(np, "arc" + name[1:]) for name in ("asin", "acos", "atan", "asinh", "atanh")},
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "rsqrt": lambda x: x**-0.5,
    "absf": abs,
    "roundeven": np.rint,
    "round": lambda x: np.floor(x + 0.5),
}
BINARY = {
    arith.addf: np.add,
    arith.subf: np.subtract,
    arith.mulf: np.multiply,
    arith.divf: np.divide,
    arith.remf: np.fmod,
    arith.maximumf: np.maximum,
    arith.minimumf: np.minimum,
    arith.maxnumf: np.fmax,
    arith.minnumf: np.fmin,
    math.powf: np.power,
    math.atan2: np.arctan2,
    math.copysign: np.copysign,
    (lambda x, y: math.fma(x, y, x)): lambda x, y: x * y + x,
    (lambda x, y: arith.negf(x)): lambda x, y: -x,
}
FLOAT_FUNCTIONS = [*(lambda x, y, name=name: getattr(math, name)(x) for name in UNARY), *BINARY]


@pytest.mark.parametrize("dtype, lanes", [*zip(FLOATS, [2, 2, 0, 0], strict=True), (jnp.float8_e4m3fn, 0)])
def test_float_functions(dtype, lanes):
    x, y = (np.random.default_rng(0).uniform(0.1, 0.9, (2, 32)) * [[1], [-3]]).astype(dtype)
    y[0] = np.nan
    wide_x, wide_y = x.astype(np.float64), y.astype(np.float64)
    expected = [*(f(wide_x) for f in UNARY.values()), *(f(wide_x, wide_y) for f in BINARY.values())]
    result = elementwise(FLOAT_FUNCTIONS, [x, y], dtype, lanes).astype(np.float64)
    tolerance = float(jnp.finfo(dtype).eps) * (1 if x.itemsize < 4 else 8)
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=float(jnp.finfo(dtype).smallest_subnormal))


@pytest.mark.parametrize("target", ["sm_80", "sm_100a"])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_target_has_the_half_precision_functions(dtype, target):
    x = array((64,), dtype)
    (compiled,) = mgpu.compile(elementwise_kernel(FLOAT_FUNCTIONS, [x, x], dtype, lanes=2), x, x, target=target)
    assert f".target {target}" in compiled.ptx and compiled.cubin.startswith(b"\x7fELF")


def test_approximations_use_the_special_function_unit():
    names = ["exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sqrt", "rsqrt"]
    functions = [functools.partial(getattr(math, name), fastmath=arith.FastMathFlags.afn) for name in names]
    x = np.linspace(0.1, 3, 32, dtype=np.float32)
    kernel = elementwise_kernel(functions, [x], x.dtype)
    np.testing.assert_allclose(kernel(x), [UNARY[name](x) for name in names], rtol=1e-3, atol=1e-5)
    ptx = mgpu.compile(kernel, x)[0].ptx
    assert ptx.count(".approx") == len(names) - 1 and "fma" not in ptx  # log and log2 share an instruction.


@pytest.mark.parametrize("flags, fused", [(arith.FastMathFlags.none, False), (arith.FastMathFlags.contract, True)])
def test_multiply_and_add_fuse_only_on_request(flags, fused):
    x, y = np.full(1, 1 + 2**-12, np.float32), np.full(1, -(1 + 2**-11), np.float32)
    result = elementwise(
        [lambda x, y: arith.addf(arith.mulf(x, x, fastmath=flags), y, fastmath=flags)], [x, y], x.dtype
    )
    assert result.item() == (2**-24 if fused else 0)


def assert_same_floats(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(expected)]) for x in (actual, expected)))


def every_value(dtype):
    return np.arange(2 ** jnp.finfo(dtype).bits, dtype=np.uint8).view(dtype)


@pytest.mark.parametrize("dtype", [*NARROW, jnp.float8_e8m0fnu])
def test_narrow_floats_widen_exactly(dtype):
    x = every_value(dtype)
    assert_same_floats(elementwise([lambda x: arith.extf(shaped_like(x, np.float32), x)], [x], np.float32, 2)[0], x)


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_floats_round_as_ml_dtypes_does(dtype):
    values = np.unique(every_value(dtype).astype(np.float32))
    ties = (values[1:] + values[:-1]) / 2
    specials = [np.inf, -np.inf, 1e9, -1e9, -0.0, 1e-30, -1e-30] + [np.nan] * bool(np.isnan(values).any())
    x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), specials])
    x = np.resize(x.astype(np.float32), 1032)
    result = elementwise([lambda x: arith.truncf(shaped_like(x, dtype), x)], [x], dtype, lanes=2)
    assert_same_floats(result[0], x.astype(dtype))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    "dtype, source, convert",
    [
        (jnp.bfloat16, np.float64, arith.truncf),
        (jnp.float16, np.float64, arith.truncf),
        (jnp.float8_e5m2, np.float64, arith.truncf),
        (jnp.bfloat16, np.int32, arith.sitofp),
        (jnp.bfloat16, np.int64, arith.sitofp),
        (jnp.bfloat16, np.uint64, arith.uitofp),
    ],
)
def test_conversions_round_once(dtype, source, convert, target):
    if mgpu.runtime.devices.gpu_in_use() and target != mgpu.current_target().name:
        pytest.skip("This GPU is another target.")
    step, is_float = float(jnp.finfo(dtype).eps), source is np.float64
    scale = 1 if is_float else 2 ** (8 * np.dtype(source).itemsize - 2)
    just_above_a_tie = np.array([(1 + step / 2) + 2**-40 if is_float else int(scale * (1 + step / 2)) + 1], source)
    with mgpu.target(target):
        result = elementwise([lambda x: convert(shaped_like(x, dtype), x)], [just_above_a_tie], dtype)
    assert float(result.item()) == scale * (1 + step)


def test_directed_rounding():
    modes = [arith.RoundingMode.downward, arith.RoundingMode.upward, arith.RoundingMode.toward_zero]
    functions = [lambda x, mode=mode: arith.truncf(ir.F16Type.get(), x, roundingmode=mode) for mode in modes]
    result = elementwise(functions, [np.array([2048.5, -2048.5], np.float32)], np.float16)
    np.testing.assert_array_equal(result, [[2048, -2050], [2050, -2048], [2048, -2048]])


def test_comparisons_store_a_byte_each():
    x, y = np.array([[1, 2, np.nan, np.inf], [2, 2, 1, 0]], np.float32)
    less, unordered = (functools.partial(arith.cmpf, p) for p in (arith.CmpFPredicate.OLT, arith.CmpFPredicate.UNO))
    result = elementwise([less, unordered, lambda x, y: math.isinf(x)], [x, y], np.bool_, lanes=4)
    np.testing.assert_array_equal(result, [x < y, np.isnan(x), np.isinf(x)])


@pytest.mark.parametrize("length", [4, 128])  # MLIR prints long constants in hexadecimal.
@pytest.mark.parametrize("dtype", [np.int8, jnp.bfloat16, np.float32, jnp.float8_e5m2])
def test_vector_constants(dtype, length):
    values = np.resize([0.1, -3, 7, 100 if dtype is np.int8 else -np.inf], length).astype(dtype)

    def body(out):
        ty = ir.VectorType.get((length,), out.type.element_type)
        elements = [types.c(number.item(), ty.element_type).owner.attributes["value"] for number in values]
        vector.store(arith.constant(ty, ir.DenseElementsAttr.get(elements, ty)), out, [index(0)])

    assert_same_floats(run(body, (), array((length,), dtype)), values)


def test_vector_rearrangements():
    def body(x, out, total):
        v = vector.load(ir.VectorType.get((4,), x.type.element_type), x, [index(0)])
        tail = vector.extract_strided_slice(ir.VectorType.get((2,), v.type.element_type), v, [2], [2], [1])
        rows = [
            vector.shuffle(tail, v, [5, 0, 2, 1]),
            vector.insert_strided_slice(tail, v, [1], [1]),
            vector.interleave(*reversed(vector.deinterleave(v))),
            vector.broadcast(v.type, vector.extract(v, [], [1])),
            vector.insert(vector.extract(v, [], [0]), v, [], [3]),
        ]
        for row, value in enumerate(rows):
            vector.store(value, out, [index(row), index(0)])
        for row, kind in enumerate([vector.CombiningKind.ADD, vector.CombiningKind.MAXSI]):
            memref.store(vector.reduction(v.type.element_type, kind, v), total, [index(row)])

    out, total = run(body, (np.array([1, 2, 3, -4], np.int32),), (array((5, 4)), array((2,))))
    assert out.tolist() == [[-4, 3, 1, -4], [1, 3, -4, -4], [2, 1, -4, 3], [2, 2, 2, 2], [1, 2, 3, 1]]
    assert total.tolist() == [2, 3]
