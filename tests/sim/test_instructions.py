"""Instructions against NumPy, which needs no GPU. test_against_gpu.py covers far more forms where there is one."""

import ml_dtypes
import numpy as np
import pytest
from instruction_forms import DTYPES, FORMS, as_reals, expand, width_of
from unit_launches import VARIANTS

ORACLES = {
    "add.rn.<f16|bf16|f32|f64>: T T T": np.add,
    "mul.rn.<f16|bf16|f32|f64>: T T T": np.multiply,
    "div.rn.<f32|f64>: T T T": np.divide,
    "sqrt.rn.<f32|f64>: T T": np.sqrt,
    "fma.rn.f16: T T T T": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype("f8"),
    "cvt.rn.<f16.f32|bf16.f32|f16.f64|f32.f64|f32.s64|f64.u64|f16.s32>: D T": lambda a: a,
    "cvt.<f32.f16|f64.bf16|s32.s8|u16.s64>: D T": lambda a: a,
    "cvt.rni.f32.f32: D T": np.rint,
    "cvt.rmi.s32.f32: D T": lambda a: np.nan_to_num(np.floor(a.astype("f8"))).clip(-(2**31), 2**31 - 1),
    "cvt.sat.s8.s32: D T": lambda a: a.clip(-128, 127),
    "sub.<u16|s32|u64>: T T T": np.subtract,
    "max.<s16|u32|s64>: T T T": np.maximum,
    "mul.hi.<s32|u64|s64>: T T T": lambda a, b: a.astype(object) * b.astype(object) >> 8 * a.itemsize,
    "mad.lo.<s32|u64>: T T T T": lambda a, b, c: a * b + c,
    "shr.<s16|u32|s64>: T T n": lambda a, n: a.astype(object) >> n.astype(object),
    "setp.lt.<s16|u32|s64|f16|f32>: p T T": np.less,
    "setp.geu.f64: p T T": lambda a, b: ~(a < b),
    "lop3.b32: b32 b32 b32 b32 0xE8": lambda a, b, c: a & b | a & c | b & c,
    "shfl.sync.bfly.b32: b32 b32 5 31 -1": lambda a: a[np.arange(a.size) ^ 5],
    "redux.sync.min.s32: T T -1": lambda a: a.reshape(-1, 32).min(1).repeat(32),
}


def dtype_of(name):
    return np.dtype(DTYPES.get(name) or f"{'i' if name[0] == 's' else 'u'}{width_of(name) // 8}")


def typed(name, bits):
    return bits.astype(f"u{width_of(name) // 8}").view(dtype_of(name))


@pytest.mark.parametrize(
    "form, oracle", [pytest.param(form, f, id=str(form)) for line, f in ORACLES.items() for form in expand(line)]
)
def test_agrees_with_numpy(form, oracle):
    with np.errstate(all="ignore"):
        expected = oracle(*map(typed, form.sources, form.inputs())).astype(dtype_of(form.result))
    result = typed(form.result, form.launch().outputs()[0])
    if dtype_of(form.result).kind not in "iu":
        with np.errstate(invalid="ignore"):
            result, expected = result.astype("f8"), expected.astype("f8")
        np.testing.assert_array_equal(np.signbit(result[result == 0]), np.signbit(expected[result == 0]))
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("narrow", ["e4m3", "e5m2", "e2m1", "e2m3", "e3m2"])
def test_narrow_floats_round_and_saturate_as_ml_dtypes_does(narrow):
    dtype = DTYPES.get(narrow) or getattr(ml_dtypes, f"float{4 if narrow == 'e2m1' else 6}_{narrow}fn")
    (form,) = expand(f"cvt.rn.satfinite.{narrow}x2.f32: b16 f32 f32")
    packed, step, limit = form.launch().outputs()[0], 4 if narrow == "e2m1" else 8, float(ml_dtypes.finfo(dtype).max)
    for source, shift in zip(form.inputs(), (step, 0), strict=True):
        values, result = as_reals("f32", source)[:, 0], (packed >> np.uint64(shift)).astype("u1") % np.uint16(2**step)
        numbers = ~np.isnan(values)
        expected = values[numbers].clip(-limit, limit).astype("f4").astype(dtype)
        np.testing.assert_array_equal(result[numbers], expected.view("u1"))


@pytest.mark.parametrize("direction, rounds_up", [("rz", None), ("rm", False), ("rp", True)])
def test_directed_rounding_gives_the_neighbour_on_that_side(direction, rounds_up):
    (form,) = expand(f"mul.{direction}.f32: T T T")
    with np.errstate(all="ignore"):
        exact = np.multiply(*(as_reals("f32", bits)[:, 0] for bits in form.inputs()))
        nearest, up = exact.astype("f4"), exact < 0 if rounds_up is None else rounds_up
        moved = np.nextafter(nearest, np.where(up, np.inf, -np.inf).astype("f4"))
        expected = np.where(np.where(up, nearest < exact, nearest > exact), moved, nearest)
    np.testing.assert_array_equal(typed("f32", form.launch().outputs()[0]), expected)


def test_every_form_of_the_gpu_comparison_runs_clean():
    launches = [form.launch() for form in FORMS] + [make() for make in VARIANTS.values()]
    assert not [str(report) for launch in launches if (report := launch.simulate()).findings]
