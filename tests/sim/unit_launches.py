"""Launches of the matrix instructions, TMA and atomics, in every variant. Inputs are such that results are exact."""

import functools
import itertools

import ml_dtypes
import numpy as np
from instruction_forms import DTYPES, patterns, width_of
from launches import Launch
from ptx_text import kernel, vector

from mgpu import ceil_div
from mgpu.sim import TensorMap


def random_words(name, count, seed=0):
    """32-bit words of small whole numbers of a float type, or of random bits."""
    rng = np.random.default_rng(seed)
    if name not in DTYPES:
        return rng.integers(0, 2**32, count, np.uint32)
    return rng.integers(-3, 4, count * 4 // np.dtype(DTYPES[name]).itemsize).astype(DTYPES[name]).view(np.uint32)


def per_thread(verb, pointer, first, count, bank="r"):
    """Loads or stores `count` consecutive words for each thread."""
    size = 8 if bank == "d" else 4
    lines = [f"mad.wide.u32 %d31, t, {size * count}, {pointer};"]
    for i in range(count):
        pair = [f"%{bank}{first + i}", f"[%d31 + {size * i}]"]
        lines.append(f"{verb}.global.b{8 * size} {', '.join(pair if verb == 'ld' else pair[::-1])};")
    return "\n".join(lines)


def copy_shared(pointer, size, into):
    """All threads copy between `smem` and global memory."""
    move = "ld.global.b32 %r291, [%d30]; st.shared.b32 [%r292], %r291;"
    if not into:
        move = "ld.shared.b32 %r291, [%r292]; st.global.b32 [%d30], %r291;"
    return f"""{{ shl.b32 %r290, t, 2;
      again: mad.wide.u32 %d30, %r290, 1, {pointer}; mov.u32 %r292, smem; add.u32 %r292, %r292, %r290; {move}
      mov.u32 %r293, %ntid.x; mad.lo.u32 %r290, %r293, 4, %r290; setp.lt.u32 %p7, %r290, {size}; @%p7 bra again;
      fence.proxy.async; bar.sync 0; }}"""


def mma(m, k, result, a, b, suffix=""):
    bank, word_bits = ("d", 64) if a == "f64" else ("r", 32)
    bits = {"s4": 4, "u4": 4, "b1": 1}.get(a) or np.dtype(DTYPES.get(a, "u1")).itemsize * 8
    counts = [m * k * bits, 8 * k * bits, m * 8 * np.dtype(DTYPES[result]).itemsize * 8]
    na, nb, nc = (count // 32 // word_bits for count in counts)
    operands = [vector(first, count, bank) for first, count in ((16, nc), (0, na), (8, nb), (16, nc))]
    loads = [per_thread("ld", *where, bank) for where in (("a", 0, na), ("b", 8, nb), ("c", 16, nc))]
    body = f"""{" ".join(loads)}
      mma.sync.aligned.m{m}n8k{k}.row.col.{result}.{a}.{b}.{result}{suffix} {", ".join(operands)};
      {per_thread("st", "c", 16, nc, bank)}"""
    args = [
        random_words(name, count // 32, seed)
        for seed, name, count in zip(range(3), (a, b, result), counts, strict=True)
    ]
    return Launch(kernel(body, "c a b"), [args[2], *args[:2]])


def wgmma(n, result, a, b, swizzle=128, in_registers=False, transposed=(0, 0), offset=0, base=0):
    k = 256 if a == "b1" else 32 // np.dtype(DTYPES.get(a, "u1")).itemsize
    count = n // (4 if result == "f16" else 2)
    fields = (2048 >> 4) << 16 | (1024 >> 4) << 32 | base << 49 | [0, 128, 64, 32].index(swizzle) << 62
    options = ["1"] + ["1, -1"] * (result != "s32") + [str(t) for t in transposed[in_registers:] if k == 16]
    body = f"""{copy_shared("tiles", 65536, True)} {per_thread("ld", "c", 0, count)} {per_thread("ld", "a", 200, 4)}
      mov.u32 %r210, smem; add.u32 %r210, %r210, {offset}; shr.u32 %r210, %r210, 4; cvt.u64.u32 %d0, %r210;
      or.b64 %d0, %d0, {fields:#x}; add.s64 %d1, %d0, {16384 >> 4}; wgmma.fence.sync.aligned;
      wgmma.mma_async.sync.aligned.m64n{n}k{k}.{result}.{a}.{b}{".and.popc" * (a == "b1")}
        {vector(0, count)}, {vector(200, 4) if in_registers else "%d0"}, %d1, {", ".join(options)};
      wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {per_thread("st", "c", 0, count)}"""
    tiles = np.concatenate([random_words(a, 4096, 1), random_words(b, 12288, 2)])
    args = [random_words(result, 128 * count), random_words(a, 512, 3), tiles]
    return Launch(kernel(body, "c a tiles"), args, block=(128,), smem_bytes=65536)


def matrix_move(opcode, count, transposed):
    name = f"{opcode}.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    address = "mov.u32 %r9, smem; xor.b32 %r8, t, 5; mad.lo.u32 %r9, %r8, 16, %r9;"
    if opcode == "ldmatrix":
        action = f"{name} {vector(0, count)}, [%r9]; {per_thread('st', 'out', 0, count)}"
    else:
        action = f"{per_thread('ld', 'out', 0, count)} {name} [%r9], {vector(0, count)}; bar.sync 0;"
        action += copy_shared("out", 512, False)
    body = copy_shared("in", 512, True) + address + action
    return Launch(kernel(body, "out in"), [random_words("b32", 128, seed) for seed in range(2)], smem_bytes=512)


def tma(shape, box, start, dtype=np.float16, store=None, **options):
    """Loads a box and returns all of shared memory; or, with `store`, writes or reduces it into the tensor."""
    array = np.random.default_rng(0).integers(1, 99, shape).astype(dtype)
    steps = options.get("element_strides") or [1] * len(box)
    size = np.prod([ceil_div(extent, step) for extent, step in zip(box, steps, strict=True)]) * array.itemsize
    tensor, rank = f"[%d0, {{{', '.join(map(str, start[::-1]))}}}]", f"async.bulk.tensor.{len(box)}d"
    copy = f"""mbarrier.init.shared.b64 [smem + 8192], 1; fence.proxy.async;
      mbarrier.arrive.expect_tx.shared.b64 _, [smem + 8192], {size};
      cp.{rank}.shared::cluster.global.mbarrier::complete_tx::bytes [smem], {tensor}, [smem + 8192];
      wait: mbarrier.try_wait.parity.shared.b64 %p1, [smem + 8192], 0; @!%p1 bra wait;"""
    if store is not None:
        copy = f"""cp.{"reduce." * bool(store)}{rank}.global.shared::cta{store}.bulk_group {tensor}, [smem];
          cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    body = f"""{copy_shared("out", 8192, True)} mov.b64 %d0, map; cvta.param.u64 %d0, %d0;
      setp.ne.u32 %p0, t, 0; @%p0 bra done; {copy} done: bar.sync 0; {copy_shared("out", 8192, False)}"""
    ptx = kernel(body).replace("out_)", "out_, .param .align 64 .b8 map[128])")
    shared = (np.arange(8192 // array.itemsize) % 97 + 100).astype(dtype)
    return Launch(ptx, [shared, TensorMap(array, box, **options)], smem_bytes=8200)


def atomic(opcode, name, space):
    bits = width_of(name)
    a, b = ("%" + {16: "h", 32: "r", 64: "d"}[bits] + number for number in "01")
    address = "[%d9]" if space == "global" else "[%r9]"
    body = f"""mad.wide.u32 %d9, t, 8, out; mad.wide.u32 %d8, t, 8, in; mov.u32 %r9, smem; mad.lo.u32 %r9, t, 8, %r9;
      ld.global.b{bits} {a}, [%d9]; ld.global.b{bits} {b}, [%d8]; st.{space}.b{bits} {address}, {a};
      atom.{space}.{opcode}.{name} {a}, {address}, {b}{f", {a}" * (opcode == "cas")};
      ld.{space}.b{bits} {b}, {address}; st.global.b{bits} [%d9], {b}; st.global.b{bits} [%d8], {a};"""
    return Launch(kernel(body, "out in"), [patterns(name, 0), patterns(name, 1)], block=(1024,), smem_bytes=8192)


def variants():
    """Yields (function, arguments, keywords)."""
    for m, k, *types in [
        *((16, k, *types) for k in (8, 16) for types in (("f32", "f16"), ("f16", "f16"), ("f32", "bf16"))),
        *((16, k, "f32", "tf32") for k in (4, 8)),
        *((m, k, "f64", "f64") for m, k in ((8, 4), (16, 4), (16, 8), (16, 16))),
    ]:
        yield mma, (m, k, *types, types[1]), {}
    yield mma, (16, 32, "f32", "e4m3", "e5m2"), {}
    for m, depth in ((8, 128), (16, 128), (16, 256)):
        yield mma, (m, depth // 8, "s32", "s8", "u8"), {}
        yield mma, (m, depth // 4, "s32", "u4", "s4", ".satfinite"), {}
        yield from ((mma, (m, depth, "s32", "b1", "b1", f".{op}.popc"), {}) for op in ("and", "xor"))
    for swizzle, transposed in itertools.product((0, 32, 64, 128), ((0, 0), (1, 0), (0, 1))):
        yield wgmma, (136, "f32", "bf16", "bf16", swizzle, False, transposed), {}
    for types in ("f16 f16 f16", "f32 tf32 tf32", "f32 e4m3 e5m2", "f16 e5m2 e4m3", "s32 s8 u8", "s32 b1 b1"):
        yield from ((wgmma, (24, *types.split(), 64, in_registers), {}) for in_registers in (False, True))
    for swizzle, offset, base in ((128, 96, 0), (128, 384, 0), (128, 384, 3), (64, 128, 1), (64, 288, 0), (32, 128, 1)):
        yield wgmma, (256, "f32", "f16", "f16", swizzle), {"offset": offset, "base": base}
    for arguments in itertools.product(("ldmatrix", "stmatrix"), (1, 2, 4), (False, True)):
        yield matrix_move, arguments, {}
    for swizzle, width in ((0, 24), (32, 16), (64, 32), (128, 64), (128, 32), (64, 8)):
        yield tma, ((20, 72), (16, width), (-3, 48)), {"swizzle": swizzle}
        yield tma, ((20, 72), (16, width), (9, 48)), {"swizzle": swizzle, "store": ""}
    yield tma, ((100,), (64,), (-8,)), {}
    yield tma, ((3, 2, 5, 4, 16), (2, 2, 3, 3, 8), (2, 0, -1, 2, 8), np.float32), {}
    yield tma, ((20, 72), (11, 16), (2, 8)), {"element_strides": (3, 1)}
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64):
        yield tma, ((4, 16), (8, 8), (0, 8), dtype), {"nan_fill": True}
        yield tma, ((4, 16), (8, 8), (0, 8), dtype), {"store": ".add"}
    yield from ((tma, ((4, 16), (8, 8), (0, 8), np.uint32), {"store": f".{op}"}) for op in ("max", "inc", "dec", "xor"))
    for space, form in itertools.product(("global", "shared"), ATOMICS.split()):
        yield atomic, (*form.rsplit(".", 1), space), {}


ATOMICS = """add.u32 add.u64 min.s32 max.u32 min.s64 max.u64 inc.u32 dec.u32 and.b32 or.b64 xor.b32 exch.b64 cas.b16
cas.b32 add.f32 add.f64 add.noftz.f16 add.noftz.f16x2 add.noftz.bf16 add.noftz.bf16x2"""


def name_of(make, args, keywords):
    return "-".join([make.__name__, *(getattr(a, "__name__", str(a)) for a in (*args, *keywords.items()))])


# Each makes a launch.
VARIANTS = {
    name_of(make, args, keywords): functools.partial(make, *args, **keywords) for make, args, keywords in variants()
}
