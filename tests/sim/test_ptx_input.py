"""What `run_ptx` takes, and how it refuses the rest."""

import random

import numpy as np
import pytest
from launches import Launch
from ptx_text import HEADER, kernel

from mgpu.sim import TensorMap, run_ptx

# Directives and operands that compilers emit rarely.
RARE_SYNTAX = f"""{HEADER}
.file 1 "/a \\"folder\\"/outer.py"
.file 2 "/src" "inner.py", 1339013327, 64118
.global .align 4 .u32 table[2][2] = {{{{1, 0x2}}, {{0b11, 04}}}};
.const .f32 scale = 2.5;
.global .u64 pointers[] = {{generic(table) + 8, generic(scale)}};
.func (.reg .b32 sum) plus(.reg .b32 a, .reg .b32 b) {{ add.s32 sum, a, b; ret; }}
.visible .entry main(.param .u64 .ptr .global .align 16 out, .param .align 16 .b8 pair[16]) .maxntid 32, 1, 1 {{
  .reg .b32 %r<3>; .reg .b64 p, q; .reg .b128 wide; /* two
  lines */
  .loc 1 10 0
  ld.param.u64 p, [out];
  ld.global.u64 q, [pointers]; ld.u32 %r0, [q + -4];
  call (%r1), plus, (%r0, (1 << 4) + 2 * 3);
  st.global.u32 [p], %r1;
  ld.global.u64 q, [pointers + 8]; ld.f32 %r0, [q]; cvt.rzi.s32.f32 %r0, %r0;
  {{ .reg .b32 %r0; mov.b32 %r0, 9; }}
  st.global.u32 [p + 4], %r0;
  targets: .branchtargets wrong, wrong, right;
  brx.idx %r0, targets;
wrong: trap;
right: ld.param.b128 wide, [pair]; mov.b128 {{_, q}}, wide; st.global.u64 [p + 8], q;
  .pragma "used_bytes_mask 0xf";
  ld.global.v2.u32 {{%r0, %r1}}, [p + 16];
  .loc 2 20 1, function_name $L__info_string0, inlined_at 1 10 0
  st.global.u32 [p + 20], 1;
}}
.section .debug_str {{ $L__info_string0: .b8 95, 0 }}
"""


def test_rare_syntax_runs_and_a_fault_names_the_inlined_line():
    pair = np.array([(5, 6)], "u8,u8")[0]
    report = Launch(RARE_SYNTAX, [np.zeros(5, np.uint32), pair], block=(1,)).simulate()
    assert report.outputs[0].tolist() == [24, 2, 6, 0, 0]
    (finding,) = report.findings
    assert (finding.kind, finding.fatal, finding.locations) == ("out-of-bounds", True, (("/src/inner.py", 20),))
    assert finding.message.startswith('/src/inner.py:20 (from /a "folder"/outer.py:10): ')


@pytest.mark.parametrize(
    "body, message",
    [
        ("frobnicate.b32 %r0;", "does not know this instruction"),
        ("add.s32.sideways %r0, 1, 2;", "does not know the qualifier `.sideways`"),
        ("add.s32 %r0, 1;", "expected at least 3 operands"),
        ("add.s32 %r0, 1, 2, 3;", "expected 3 operands"),
        ("add.s32 %r300, 1, 2;", "`%r300` is not a declared register"),
        ("add.s64 %r0, 1, 2;", "cannot hold a .b64 value"),
        ("bra nowhere;", "not a label"),
        ("mov.b32 %r0, 99999999999999999999;", "fits 64 bits"),
        ("mov.b32 %r0 1;", "expected `;`"),
        ("/* open", "never closed"),
        ("{" * 100_000, "nest more than 64 deep"),
        ("mov.b32 %r0, " + "(" * 100_000, "nests more than 64 deep"),
        (".local .b8 big[1000000]; ld.local.b8 %r0, [big];", "exceeds the limit of 524288 bytes"),
        (".global .b64 big[99999][99999];", "larger than the limit"),
        ("mov.b32 %r0, é;", "cannot stand here"),
    ],
    ids=lambda text: text[:24],
)
def test_malformed_ptx_is_refused_with_its_line(body, message):
    with pytest.raises(ValueError, match=r"^PTX line 5: ") as error:
        Launch(kernel(body), [None]).simulate()
    assert message in str(error.value)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"entry": "other"}, "its kernels are: main"),
        ({"args": []}, "takes 1 arguments, but 0 were given"),
        ({"args": [np.int32(1)]}, "argument 0 has 4 bytes"),
        ({"args": [1]}, "Argument 0 is a int"),
        ({"args": [TensorMap(np.zeros((4, 6), "f"), (4, 4))]}, "stride of 24 bytes"),
        ({"args": [TensorMap(np.zeros((4, 64), "f"), (4, 64), swizzle=128)]}, "more than its swizzle"),
        ({"args": [TensorMap(np.zeros((4, 64), "f").T, (4, 4))]}, "contiguous last dimension"),
        ({"block": 1025}, "1 to 1024 threads"),
        ({"grid": (1, 65536)}, "65535"),
        ({"grid": 0}, "`grid` takes"),
        ({"grid": 3, "cluster": 2}, "not a multiple of the cluster"),
        ({"smem_bytes": 300_000}, "the limit is 232448"),
        ({"schedules": 0}, "`schedules` must be"),
    ],
)
def test_a_bad_launch_is_refused(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_ptx(kernel(""), **{"entry": "main", "grid": 1, "block": 1, "args": [None], **change})


def test_overlapping_arguments_share_their_memory_and_later_schedules_leave_it_alone():
    body = "mad.wide.u32 %d0, t, 4, a; red.global.add.u32 [%d0], 1; ld.global.u32 %r0, [b];"
    array = np.zeros(64, np.int32)
    report = run_ptx(kernel(body, "a b"), "main", grid=1, block=64, args=[array, array[40:]], schedules=3)
    assert [finding.kind for finding in report.findings] == ["race"]
    np.testing.assert_array_equal(array, 1)


def test_damaged_text_is_refused_or_runs():
    rng, refused = random.Random(0), 0
    for _ in range(500):
        start = rng.randrange(len(RARE_SYNTAX))
        damaged = RARE_SYNTAX[:start] + rng.choice(RARE_SYNTAX) + RARE_SYNTAX[start + rng.randrange(4) :]
        try:
            Launch(damaged, [np.zeros(6, np.uint32), np.zeros(1, "u8,u8")[0]]).simulate(step_limit=1000)
        except ValueError:
            refused += 1
    assert 250 < refused < 500


def test_printf_formats_as_the_device_does(capfd):
    text = ", ".join(map(str, b"%d|%5.2f|%#llx|%hhu|%s|%%|%n\n\0ok\0"))
    body = """.local .align 8 .b8 values[40]; .param .b64 a; .param .b64 b; cvta.local.u64 %d0, values;
        st.b32 [%d0], -3; st.f64 [%d0 + 8], 2.5; st.b64 [%d0 + 16], 0x1FFFFFFFF; st.b32 [%d0 + 24], 257;
        cvta.global.u64 %d1, text; add.u64 %d2, %d1, 30; st.b64 [%d0 + 32], %d2;
        st.param.b64 [a], %d1; st.param.b64 [b], %d0; call vprintf, (a, b);"""
    declarations = f".extern .func vprintf(.param .b64 a, .param .b64 b); .global .b8 text[] = {{{text}}};"
    Launch(kernel(body) + declarations, [None], block=(2,)).outputs()
    assert capfd.readouterr().out == "-3| 2.50|0x1ffffffff|1|ok|%|%n\n" * 2
