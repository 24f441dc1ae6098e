"""The forms of tcgen05 that Triton's and CUTLASS's kernels leave out, against NumPy."""

import functools

import ml_dtypes
import numpy as np
import pytest
import tensor_memory_ptx as ptx
from matmul_runs import integers
from ptx_text import vector, wait_on
from tensor_memory_ptx import instruction_descriptor as describe

from mgpu.sim import run_ptx

ROW_OF_LANE = np.arange(128)
small_integers = functools.partial(integers, dtype=np.float32)


def simulate(body, cells=None, shared=None):
    """Fills 32 columns with `cells` and shared memory with `shared`, runs `body`, and returns those columns."""
    cells = np.zeros((128, 32), "I") if cells is None else cells.copy()
    shared = np.zeros(16, "B") if shared is None else shared
    reads = " ".join(f"ld.global.v4.b32 {vector(i, 4)}, [out + {4 * i}];" for i in range(0, 32, 4))
    writes = " ".join(f"st.global.v4.b32 [out + {4 * i}], {vector(i, 4)};" for i in range(0, 32, 4))
    text = f"""mad.wide.u32 out, t, 128, out; {reads} {ptx.store(0, 32)} {ptx.WAIT_STORE}
        {ptx.fetch(shared.nbytes)} {ptx.WAIT_FETCH} bar.sync 0;
        {body} {ptx.WAIT_LOAD} {ptx.WAIT_STORE} {ptx.commit()} {ptx.WAIT_COMMIT} {ptx.load(0, 32)} {writes}"""
    module = ptx.module(ptx.with_tensor_memory(text), "out in")
    report = run_ptx(module, "main", grid=1, block=128, args=[cells, shared], smem_bytes=ptx.SHARED_BYTES)
    assert not report.findings, str(report)
    return cells


def tiled(matrix):
    """The bytes of a K-major matrix as the prelude's `tile` describes them, if rows have 32 bytes."""
    rows = np.ascontiguousarray(matrix).view("B")
    return rows.reshape(-1, 8, rows.shape[1] // 16, 16).transpose(0, 2, 1, 3).ravel()


def below(limit, *shape, dtype="B"):
    return np.random.default_rng(shape).integers(0, limit, shape, dtype=dtype)


def words(*shape):
    return below(2**32, *shape, dtype="I")


def test_halves_of_a_split_load_and_packing():
    cells = words(128, 32)
    body = f"tcgen05.ld.sync.aligned.16x32bx2.x1.pack::16b.b32 {{%r0}}, [lanes + 2], 8; {ptx.store(31)}"
    lane, column = ROW_OF_LANE & ~16, 2 + (ROW_OF_LANE & 16) // 2
    expected = cells[lane, column] & 0xFFFF | cells[lane, column + 1] << 16
    np.testing.assert_array_equal(simulate(body, cells)[:, 31], expected)


def test_a_store_unpacks():
    cells = words(128, 32)
    result = simulate("tcgen05.st.sync.aligned.32x32b.x1.unpack::16b.b32 [lanes + 4], {%r0};", cells)
    np.testing.assert_array_equal(result[:, 4:6] & 0xFFFF, cells[:, :1].copy().view("H"))


@pytest.mark.parametrize(
    "form, dtype, reduce",
    [
        ("max.s32", "i", lambda x: x.max(1)),
        ("min.u32", "I", lambda x: x.min(1)),
        ("min.abs.f32", "f", lambda x: np.nanmin(abs(x), 1)),
        ("max.NaN.f32", "f", lambda x: x.max(1)),
    ],
)
def test_a_load_reduces(form, dtype, reduce):
    values = np.random.default_rng(0).standard_normal((128, 32)).astype("f")
    values[::3, 1] = np.nan
    body = f"tcgen05.ld.red.sync.aligned.32x32b.x4.{form} {{%r1, %r2, %r3, %r4}}, %r0, [lanes]; {ptx.store(31)}"
    np.testing.assert_array_equal(simulate(body, values.view(dtype))[:, 31], reduce(values.view(dtype)[:, :4]))


@pytest.mark.parametrize(
    "shape, rows, columns",
    [
        ("128x256b", ROW_OF_LANE, 8),
        ("128x128b", ROW_OF_LANE, 4),
        ("64x128b.warpx2::02_13", ROW_OF_LANE % 64, 4),
        ("64x128b.warpx2::01_23", ROW_OF_LANE // 64 * 32 + ROW_OF_LANE % 32, 4),
        ("32x128b.warpx4", ROW_OF_LANE % 32, 4),
        ("4x256b", np.where(ROW_OF_LANE % 32, -1, ROW_OF_LANE // 32), 8),
    ],
)
def test_a_copy_spreads_rows_over_lanes(shape, rows, columns):
    matrix, expected = words(128, 8), np.zeros((128, 32), "I")
    expected[rows >= 0, 8 : 8 + columns] = matrix[rows[rows >= 0], :columns]
    result = simulate(f"@first tcgen05.cp.cta_group::1.{shape} [lanes + 8], tile;", shared=tiled(matrix))
    np.testing.assert_array_equal(result, expected)


def padded(codes, bits):
    """Packs each 16 codes of a row into the start of 16 bytes."""
    used = np.unpackbits(codes[..., None], -1, bits, "little").reshape(len(codes), -1, 16 * bits)
    return np.packbits(np.pad(used, ((0, 0), (0, 0), (0, 128 - 16 * bits))), -1, "little").reshape(codes.shape)


@pytest.mark.parametrize("source, bits, shift", [("b4x16_p64", 4, 2), ("b6x16_p32", 6, 0)])
def test_a_copy_decompresses(source, bits, shift):
    codes = below(2**bits, 128, 32)
    body = f"@first tcgen05.cp.cta_group::1.128x256b.b8x16.{source} [lanes], tile;"
    np.testing.assert_array_equal(simulate(body, shared=tiled(padded(codes, bits))).view("B")[:, :32], codes << shift)


def test_a_shift_moves_31_lanes():
    cells = words(128, 32)
    expected = cells.copy()
    expected[32:63, 8:16] = cells[33:64, 8:16]
    np.testing.assert_array_equal(
        simulate("@first tcgen05.shift.cta_group::1.down [lanes + 0x200008];", cells), expected
    )


def multiply(kind, descriptor, rest="yes", lane=0):
    """A lies at `smem`, and B 4096 bytes on."""
    return f"""add.u64 %d0, tile, 256;
        @first tcgen05.mma.cta_group::1.kind::{kind} [lanes + {lane << 16}], tile, %d0, {descriptor}, {rest};"""


def test_negation_input_scale_and_disabled_lanes():
    a, b, cells = small_integers(128, 16), small_integers(16, 16), small_integers(128, 32)
    body = multiply("f16", describe(more=1 << 13), "{1, 0, 0, 0x80000000}, yes, 2")
    expected = cells.copy()
    expected[1:127, :16] = (cells[:, :16] / 4 - a @ b.T)[1:127]
    np.testing.assert_array_equal(simulate(body, cells, tiled(np.vstack([a, b]).astype("e"))), expected)


def test_64_rows_in_the_upper_half_of_each_warps_lanes():
    a, b, expected = small_integers(128, 16), small_integers(16, 16), np.zeros((128, 32), "f")
    expected[ROW_OF_LANE & 16 > 0, :16] = a[:64] @ b.T
    result = simulate(multiply("f16", describe(m=64), "no", lane=16), shared=tiled(np.vstack([a, b]).astype("e")))
    np.testing.assert_array_equal(result.view("f"), expected)


def test_six_bit_elements():
    a, b = below(64, 128, 32), below(64, 16, 32)
    result = simulate(multiply("f8f6f4", describe(a=3, b=4), "no"), shared=tiled(padded(np.vstack([a, b]), 6)))
    expected = a.view(ml_dtypes.float6_e2m3fn).astype("f") @ b.view(ml_dtypes.float6_e3m2fn).astype("f").T
    np.testing.assert_array_equal(result.view("f")[:, :16], expected)


@pytest.mark.parametrize("saturates, expected", [(1, 2**31 - 1), (0, -(2**31) + 22)])
def test_integers_saturate_or_wrap(saturates, expected):
    body = multiply("i8", describe(d=2, more=saturates << 3))
    assert (simulate(body, np.full((128, 32), 2**31 - 10, "i"), np.ones(8192, "B"))[:, :16] == expected).all()


def test_scales_that_cancel_do_not_overflow():
    a, b, cells = small_integers(128, 32), small_integers(16, 32), np.zeros((128, 32), "I")
    cells[:, 16:20], cells[:, 20] = 254 << 8, 0xFF00FFFF
    descriptor = describe(d=2, more=1 << 23 | 1 << 29)  # Byte 1 of A's scales holds 2^127, and byte 2 of B's 2^-127.
    body = multiply("mxf8f6f4.block_scale", descriptor, "[lanes + 16], [lanes + 20], no")
    result = simulate(body, cells, tiled(np.vstack([a, b]).astype(ml_dtypes.float8_e4m3fn)))
    np.testing.assert_array_equal(result.view("f")[:, :16], a @ b.T)


def test_sparse_rows_skip_elements_of_b():
    a, b, cells = small_integers(128, 32), small_integers(16, 64), np.zeros((128, 32), "I")
    b[:, 3::4] = np.inf
    positions = np.array([(0, 1), (0, 2), (1, 2)])[below(3, 128, 16)]
    nibbles = positions @ [1, 4]
    cells[:, 16:18] = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).astype("B").view("I")
    descriptor = describe(a=1, b=1, more=4)
    body = f"""add.u64 %d0, tile, {256 + (16 << 32)};
        @first tcgen05.mma.sp.cta_group::1.kind::f8f6f4 [lanes], tile, %d0, [lanes + 16], {descriptor}, no;"""
    shared = np.concatenate([tiled(matrix.astype(ml_dtypes.float8_e5m2)) for matrix in (a, b)])
    taken = b[:, (positions + 4 * np.arange(16)[:, None]).reshape(128, 32)]
    np.testing.assert_array_equal(simulate(body, cells, shared).view("f")[:, :16], np.einsum("mk,nmk->mn", a, taken))


@pytest.mark.parametrize("form", ["ws.cta_group::1.kind::f16", "cta_group::1.kind::f16.ashift"])
def test_missing_forms_are_refused_by_name(form):
    with pytest.raises(ValueError, match=r"the simulator lacks.* \.(ws|ashift)"):
        simulate(f"@first tcgen05.mma.{form} [lanes], [lanes + 16], tile, {describe()}, no;")


def test_every_cluster_runs_or_is_cancelled_once():
    body = f"""@!first ret; .reg .b128 response; mbarrier.init.shared.b64 {ptx.BARRIER}, 1;
        mad.wide.u32 %d0, block, 8, out; red.global.add.u32 [%d0], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, {ptx.BARRIER}, 16;
        clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 {ptx.RESULT}, {ptx.BARRIER};
        {wait_on(ptx.BARRIER)} ld.shared.b128 response, {ptx.RESULT};
        clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p1, response; @!%p1 ret;
        clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r0, response;
        mad.wide.u32 %d0, %r0, 8, out; red.global.add.u32 [%d0 + 4], 1;"""
    counts = np.zeros((200, 2), "i")
    assert not run_ptx(ptx.module(body), "main", grid=200, block=32, args=[counts], smem_bytes=200_000).findings
    assert counts.tolist() == 148 * [[1, 0]] + 52 * [[0, 1]]
