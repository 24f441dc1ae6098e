"""Forms of the scalar, conversion and warp-wide instructions, each with a kernel that applies it to many values."""

import dataclasses
import itertools
import re

import ml_dtypes
import numpy as np
from launches import Launch
from ptx_text import kernel

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s32": np.int32,
}
COUNT = 1024
ROUNDINGS = "rn|rz|rm|rp"
INTEGERS = "u16|s16|u32|s32|u64|s64"

# `<a|b>` stands for each choice in turn. After the colon come the types of the result and the sources: `T` is the
# opcode's last type and `D` the one before, `n` is a small count, and `p` a predicate.
EXACT = f"""
<add|sub|min|max|div|rem|mul.lo|mul.hi>.<{INTEGERS}>: T T T
<mad.lo|mad.hi|sad>.<{INTEGERS}>: T T T T
mul.wide.<u16|s16>: b32 T T
mul.wide.<u32|s32>: b64 T T
mad.wide.<u32|s32>: b64 T T b64
<add.sat|sub.sat|min.relu|max.relu>.s32: s32 s32 s32
<add|min|max>.<u16x2|s16x2>: b32 b32 b32
mad.hi.sat.s32: s32 s32 s32 s32
mul24.<lo|hi>.<u32|s32>: T T T
mad24.<lo|hi>.<u32|s32>: T T T T
<abs|neg>.<s16|s32|s64>: T T
<dp4a|dp2a.lo|dp2a.hi>.<u32|s32>.<u32|s32>: b32 b32 b32 b32
<and|or|xor>.<b16|b32|b64>: T T T
<not|cnot>.<b16|b32|b64>: T T
shl.<b16|b32|b64>: T T n
shr.<{INTEGERS}>: T T n
shf.<l|r>.<wrap|clamp>.b32: b32 b32 b32 n
<popc|clz>.<b32|b64>: u32 T
brev.<b32|b64>: T T
bfind<|.shiftamt>.<u32|s32|u64|s64>: u32 T
bfe.<u32|s32|u64|s64>: T T n n
bfi.<b32|b64>: T T T n n
szext.<wrap|clamp>.<u32|s32>: T T n
bmsk.<wrap|clamp>.b32: b32 n n
prmt.b32<|.f4e|.b4e|.rc8|.ecl|.ecr|.rc16>: b32 b32 b32 b32
lop3.b32: b32 b32 b32 b32 <0xE8|0x96|0x1B>
setp.<eq|ne|lt|le|gt|ge>.<s16|u32|s32|u64|s64>: p T T
setp.<eq|ne|lt|ge|equ|neu|ltu|geu|num|nan>.<f16|bf16|f32|f64>: p T T
setp.le.<and|or|xor>.ftz.f32: p f32 f32 p
set.<lt|neu>.<u32|f32>.<f32|f64>: b32 T T
set.gt.<u32.f16x2|f16x2.f16x2>: b32 f16x2 f16x2
set.gt.bf16x2.bf16x2: b32 bf16x2 bf16x2
selp.<b16|f32|b64>: T T T p
slct.b32.<s32|f32>: b32 b32 b32 T
testp.<finite|infinite|number|notanumber|normal|subnormal>.<f32|f64>: p T
<add|sub|mul|div>.<{ROUNDINGS}>.<f32|f64>: T T T
<add|mul>.rn<.ftz|.sat>.f32: f32 f32 f32
fma.<{ROUNDINGS}>.<f32|f64>: T T T T
fma.rn<.ftz|.sat>.f32: f32 f32 f32 f32
<rcp|sqrt>.<{ROUNDINGS}>.<f32|f64>: T T
<div.rn|min|max>.ftz.f32: f32 f32 f32
<add|sub|mul>.rn.<f16|f16x2|bf16|bf16x2>: T T T
<add|mul>.rn<.ftz|.sat>.<f16|f16x2>: T T T
fma.rn<|.relu>.<f16|f16x2|bf16|bf16x2>: T T T T
<min|max><|.NaN|.xorsign.abs>.<f16|bf16x2|f32>: T T T
<min|max>.f64: f64 f64 f64
copysign.<f32|f64>: T T T
<abs|neg>.<f16|f16x2|bf16|bf16x2|f32|f64>: T T
cvt.<u8|s8|u16|s32|u64>.<s8|u16|s32|s64>: D T
cvt.sat.<u8|s8|u16|s16|u32>.<s32|s64|u64>: D T
cvt.<{ROUNDINGS}>.<f16|bf16|f32|f64>.<s32|u64|s64>: D T
cvt.<rni|rzi|rmi|rpi>.<s8|u16|s32|u32|s64|u64>.<f16|f32|f64>: D T
cvt.<rni|rzi>.<s32|u64>.bf16: D bf16
cvt.<rni|rzi|rmi|rpi>.<f16.f16|bf16.bf16|f32.f32|f64.f64>: D T
cvt.<{ROUNDINGS}>.<f16.f32|bf16.f32|f16.f64|bf16.f64|f32.f64>: D T
cvt.<f32.f16|f32.bf16|f64.f16|f64.bf16|f64.f32|ftz.f64.f32|rn.f16.bf16|rn.bf16.f16>: D T
cvt.<sat.f32.f32|ftz.f32.f32|rn.ftz.f32.f64|rn.sat.f16.f32|rpi.ftz.s32.f32>: D T
cvt.<rn|rz><.relu|.satfinite>.<f16|bf16>.f32: D f32
cvt.<rn|rz><|.relu|.satfinite>.<f16x2|bf16x2>.f32: D f32 f32
cvt.<rna|rna.satfinite|rn|rz|rn.relu>.tf32.f32: b32 f32
cvt.rn.satfinite<|.relu>.<e4m3x2|e5m2x2>.f32: D f32 f32
cvt.rn.satfinite<|.relu>.<e4m3x2|e5m2x2>.f16x2: D f16x2
cvt.rn<|.relu>.f16x2.<e4m3x2|e5m2x2>: D T
cvt.pack.sat.<u16|s16>.s32: b32 s32 s32
cvt.pack.sat.<u8|s8|u4|s4|u2|s2>.s32.b32: b32 s32 s32 b32
shfl.sync.<up|down|bfly|idx>.b32: b32 b32 n <0|31|0x101F|0x1800> -1
vote.sync.<all|any|uni>.pred: p p -1
vote.sync.ballot.b32: b32 p -1
match.<any|all>.sync.b32: b32 n -1
redux.sync.<add|min|max>.<u32|s32>: T T -1
redux.sync.<and|or|xor>.b32: b32 b32 -1
movmatrix.sync.aligned.m8n8.trans.b16: b32 b32
"""

# Each has its relative and absolute error, from the PTX ISA with room for our own rounding.
APPROXIMATE = {
    "<rcp|sqrt|rsqrt|ex2>.approx<|.ftz>.f32: f32 f32": (2**-21, 2**-148),
    "div.<approx|full><|.ftz>.f32: f32 f32 f32": (2**-21, 2**-147),
    "lg2.approx<|.ftz>.f32: f32 f32": (2**-21, 2**-21),
    "<sin|cos>.approx.f32: f32 angle": (0, 2**-19),
    "tanh.approx.f32: f32 f32": (2**-10, 0),
    "<ex2|tanh>.approx.f16: f16 f16": (2**-9, 2**-23),
    "<ex2.approx.ftz|tanh.approx>.bf16: bf16 bf16": (2**-6, 0),
    "<rcp|rsqrt>.approx.ftz.f64: f64 f64": (2**-18, 0),
    "rsqrt.approx.f64: f64 f64": (2**-50, 0),
}

# The bits of the exponent and of the mantissa.
FORMATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52), "e4m3": (4, 3), "e5m2": (5, 2)}


def width_of(name):
    element = name.removesuffix("x2")
    if element in FORMATS:
        return (1 + sum(FORMATS[element])) * (1 + (element != name))
    return int(name[1:]) if name[1:].isdigit() else 32


def as_reals(name, bits):
    """The elements in each pattern as float64, a row for each pattern. None unless `name` is a float type."""
    if (element := name.removesuffix("x2")) not in FORMATS:
        return None
    with np.errstate(invalid="ignore"):
        return bits.astype(f"u{width_of(name) // 8}").view(DTYPES[element]).astype("f8").reshape(len(bits), -1)


def real_patterns(name, rng):
    """Edge values first. The rest have few mantissa bits set, or many, so that ties and carries are common."""
    exponent, mantissa = FORMATS[name]
    one, top = (1 << exponent - 1) - 1, (1 << exponent) - 1
    fields = [(0, 0), (0, 1), (1, 0), (one, 0), (one, 1), (top - 1, (1 << mantissa) - 1), (top, 0), (top, 1)]
    edges = [(sign << exponent | e) << mantissa | m for e, m in fields for sign in (0, 1)]
    near = rng.integers(-12, 13, COUNT) * rng.choice([0, 1, 1, 3, 6], COUNT) + one
    exponents = np.where(rng.random(COUNT) < 0.7, near, rng.integers(-2, top + 2, COUNT)).clip(0, top)
    dropped = rng.integers(0, mantissa + 1, COUNT)
    mantissas = rng.integers(0, 1 << mantissa, COUNT) >> dropped << dropped
    mantissas = (mantissas + rng.choice([0, 0, 1, -1], COUNT)) % (1 << mantissa)
    signed = (rng.integers(0, 2, COUNT) << exponent | exponents).astype("u8")
    return edges, signed << np.uint64(mantissa) | mantissas.astype("u8")


def patterns(name, position):
    """Bit patterns of a type. Across the first two operands, each edge value meets each other."""
    rng, bits = np.random.default_rng(position), width_of(name)
    if name.endswith("x2"):
        return patterns(name[:-2], position) | patterns(name[:-2], position + 5) << np.uint64(bits // 2)
    if name in ("n", "p"):
        return rng.integers(0, 70 if name == "n" else 2, COUNT).astype("u8")
    if name == "angle":
        return rng.uniform(-np.pi, np.pi, COUNT).astype("f").view("u4").astype("u8")
    if name in FORMATS:
        edges, values = real_patterns(name, rng)
    else:
        edges = [
            (power + step) % 2**bits for power in (0, 2 ** (bits - 1), 2 ** (bits // 2), 3) for step in range(-2, 2)
        ]
        values = (rng.integers(-(2**63), 2**63, COUNT) >> rng.integers(64 - bits, 64, COUNT)).astype("u8")
    values[:256] = np.array(edges, "u8")[np.arange(256) // 16 ** (position % 2) % 16]
    return values & np.uint64(2**bits - 1)


@dataclasses.dataclass(frozen=True)
class Form:
    opcode: str
    result: str
    sources: tuple  # Types, and constants as they are written.
    error: tuple = (0, 0)

    def __str__(self):
        return "_".join([self.opcode, *(source for source in self.sources if not source[0].isalpha())])

    def inputs(self):
        return [patterns(name, i) for i, name in enumerate(self.sources) if name[0].isalpha()]

    def launch(self):
        def register(name, index):
            return f"%p{index}" if name == "p" else f"%{'hhrd'[max(width_of(name).bit_length() - 4, 0)]}{index}"

        lines = ["mul.wide.u32 %d9, t, 8; add.s64 in, in, %d9; add.s64 out, out, %d9;"]
        operands = [register(self.result, 0)]
        for i, name in enumerate(self.sources, 1):
            operands.append(register(name, i) if name[0].isalpha() else name)
            address = f"[in + {(i - 1) * COUNT * 8}]"
            if name == "p":
                lines.append(f"ld.global.b32 %r9, {address}; setp.ne.b32 %p{i}, %r9, 0;")
            elif name[0].isalpha():
                lines.append(f"ld.global.b{width_of(name)} {operands[-1]}, {address};")
        lines.append(f"{self.opcode} {', '.join(operands)};")
        stored = "%r0" if self.result == "p" else operands[0]
        lines += ["selp.b32 %r0, 1, 0, %p0;"] * (self.result == "p")
        lines.append(f"st.global.b{width_of(self.result)} [out], {stored};")
        args = [np.zeros(COUNT, "u8"), np.stack(self.inputs())]
        return Launch(kernel("\n".join(lines), "out in"), args, block=(COUNT,))


def expand(line, error=(0, 0)):
    parts = [part.split("|") for part in re.split("[<>]", line)]
    for choice in itertools.product(*parts):
        opcode, types = "".join(choice).split(": ")
        named = dict(zip("TD", reversed(opcode.split(".")), strict=False))
        result, *sources = (named.get(name, name) for name in types.split())
        yield Form(opcode, result, tuple(sources), error)


FORMS = [form for line in EXACT.strip().splitlines() for form in expand(line)]
FORMS += [form for line, error in APPROXIMATE.items() for form in expand(line, error)]
