"""Each broken kernel gets its finding at the right lines, and its repaired twin gets none.

In a body, lines marked `// !` are those that the finding must name. `[[broken|repaired]]` tells the twins apart.
"""

import re

import numpy as np
import pytest
from launches import kernel

from mgpu.sim import run_ptx

# `slot` and `other` are this thread's word of shared memory and that of a thread in the other warp, `mine` is its
# word of `out`. `first` holds in thread 0, `low` in warp 0 and `leader` in block 0.
PRELUDE = """.reg .b32 slot, other, block; .reg .b64 mine; .reg .pred first, low, leader;
mov.u32 slot, smem; mad.lo.u32 slot, t, 4, slot; xor.b32 other, slot, 128; mov.u32 block, %ctaid.x;
mad.wide.u32 mine, t, 4, out; mad.wide.u32 mine, block, 512, mine;
setp.eq.u32 first, t, 0; setp.lt.u32 low, t, 32; setp.eq.u32 leader, block, 0;
"""
BAR = "[smem + 8192]"
FETCH = f"@first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [in], 256, {BAR};"
STORE = "@first cp.async.bulk.global.shared::cta.bulk_group [out], [smem], 256; cp.async.bulk.commit_group;"
FILL = "st.shared.b32 [slot], t; fence.proxy.async; bar.sync 0;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
DESCRIBE = "mov.b64 %d0, 0x40;"  # Every row of the operands is the same 128 bytes at `smem`.
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, {%r4, %r5, %r6, %r7}, %d0, 1, 1, 1, 0;"
FENCE, COMMIT, WAIT = (f"wgmma.{name};" for name in ("fence.sync.aligned", "commit_group", "wait_group 0"))


def init(count=1):
    return f"@first mbarrier.init.shared.b64 {BAR}, {count}; bar.sync 0;"


def expect(size=256):
    return f"@first mbarrier.arrive.expect_tx.shared.b64 _, {BAR}, {size};"


def wait(parity=0):
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 %p0, {BAR}, {parity}; @!%p0 bra again; }}"


def message_passing(signal, poll):
    return f"""@!first ret; @!leader bra receive;
        st.global.b32 [out], 7; // !
        {signal} ret;
        receive: {poll} setp.eq.u32 %p0, %r0, 0; @%p0 bra receive;
        ld.global.b32 %r1, [out]; // !"""


TWO_BLOCKS, CLUSTER, WARPGROUP = {"grid": 2}, {"grid": 2, "cluster": 2}, {"block": 128}
CASES = {
    "global overrun": ("out-of-bounds", {}, "st.global.b32 [mine + [[772|768]] ], t; // !"),
    "global underrun": ("out-of-bounds", {}, "ld.global.b32 %r0, [in + [[-4|0]] ]; // !"),
    "null pointer": ("out-of-bounds", {}, "mov.b64 %d0, [[0|in]]; ld.b32 %r0, [%d0]; // !"),
    "shared overrun": ("out-of-bounds", {}, "st.shared.b8 [smem + [[8200|8199]] ], 0; // !"),
    "write to an input": ("out-of-bounds", {}, "@first st.global.b32 [ [[in|out]] ], t; // !"),
    "vector alignment": ("misaligned", {}, "ld.global.v2.b32 {%r0, %r1}, [in + [[4|8]] ]; // !"),
    "undefined output": (
        "uninitialized",
        {},
        """[[|st.shared.b32 [slot], t;]]
        ld.shared.b32 %r0, [slot]; // !
        add.u32 %r0, %r0, 1; shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;
        st.global.b32 [mine], %r1; // !""",
    ),
    "undefined unless selected away": (
        "uninitialized",
        {},
        """@low st.shared.b32 [slot], t;
        ld.shared.b32 %r0, [slot]; // !
        selp.b32 %r0, %r0, 0, [[!|]]low;
        st.global.b32 [mine], %r0; // !""",
    ),
    "undefined branch": (
        "uninitialized",
        {},
        """[[|st.shared.b32 [slot], t;]]
        ld.shared.b32 %r0, [slot]; // !
        setp.eq.u32 %p0, %r0, 0;
        @%p0 ret; // !""",
    ),
    "undefined address": (
        "uninitialized",
        {},
        """[[|st.shared.b32 [slot], t;]]
        ld.shared.u8 %r0, [slot]; // !
        mad.wide.u32 %d0, %r0, 4, in;
        ld.global.b32 %r0, [%d0]; // !""",
    ),
    "read after write": (
        "race",
        {},
        """st.shared.b32 [slot], t; // !
        [[|bar.sync 0;]]
        ld.shared.b32 %r0, [other]; // !""",
    ),
    "write after read": (
        "race",
        {},
        f"""{FILL}
        ld.shared.b32 %r0, [other]; // !
        [[|bar.sync 0;]]
        st.shared.b32 [slot], 0; // !""",
    ),
    "within a warp": (
        "race",
        {},
        """st.shared.b32 [slot], t; // !
        xor.b32 %r0, slot, 4; [[|bar.warp.sync -1;]]
        ld.shared.b32 %r0, [%r0]; // !""",
    ),
    "unequal stores": ("race", TWO_BLOCKS, "@first st.global.b32 [out], [[block|1]]; // !"),
    "atomics of too narrow a scope": ("missing-fence", TWO_BLOCKS, "red.global.[[cta|gpu]].add.u32 [out], 1; // !"),
    "peer's memory": (
        "race",
        CLUSTER,
        f"""st.shared.b32 [slot], t; // !
        xor.b32 %r0, block, 1; mapa.shared::cluster.u32 %r0, slot, %r0; [[bar.sync 0;|{CLUSTER_SYNC}]]
        ld.shared::cluster.b32 %r0, [%r0]; // !
        {CLUSTER_SYNC}""",
    ),
    "flag without release": (
        "missing-fence",
        TWO_BLOCKS,
        message_passing(
            "[[|fence.acq_rel.gpu;]] st.relaxed.gpu.b32 [out + 4], 1;", "ld.acquire.gpu.b32 %r0, [out + 4];"
        ),
    ),
    "flag without acquire": (
        "missing-fence",
        TWO_BLOCKS,
        message_passing("red.release.gpu.add.u32 [out + 4], 1;", "ld.volatile.b32 %r0, [out + 4]; [[|membar.gl;]]"),
    ),
    "fence of too narrow a scope": (
        "missing-fence",
        TWO_BLOCKS,
        message_passing("membar.[[cta|gl]]; st.volatile.b32 [out + 4], 1;", "ld.acquire.gpu.b32 %r0, [out + 4];"),
    ),
    "no proxy fence": (
        "missing-fence",
        {},
        f"""st.shared.b32 [slot], t; // !
        [[|fence.proxy.async;]] bar.sync 0;
        {STORE} // !
        cp.async.bulk.wait_group 0;""",
    ),
    "proxy fence by the wrong thread": (
        "missing-fence",
        {},
        f"""st.shared.b32 [slot], t; // !
        [[@first fence.proxy.async; bar.sync 0;|bar.sync 0; @first fence.proxy.async;]]
        {STORE} // !
        cp.async.bulk.wait_group 0;""",
    ),
    "no wgmma fence": ("missing-fence", WARPGROUP, f"{FILL} {DESCRIBE} [[|{FENCE}]]\n{WGMMA} // !\n{COMMIT} {WAIT}"),
    "load not waited for": (
        "in-flight",
        {},
        f"""{init()} {expect()}
        {FETCH} // !
        bar.sync 0; [[|{wait()}]]
        ld.shared.b32 %r0, [slot]; // !
        {wait()}""",
    ),
    "store's source reused": (
        "in-flight",
        {},
        f"""{FILL}
        {STORE} // !
        cp.async.bulk.wait_group.read [[1|0]]; bar.sync 0;
        st.shared.b32 [slot], 0; // !
        cp.async.bulk.wait_group 0;""",
    ),
    "store's result read": (
        "in-flight",
        {},
        f"""{FILL}
        {STORE} // !
        cp.async.bulk.wait_group[[.read|]] 0; bar.sync 0;
        ld.global.b32 %r0, [mine]; // !""",
    ),
    "cp.async of another warp": (
        "in-flight",
        {},
        """cp.async.ca.shared.global [slot], [in], 4; // !
        [[bar.sync 0; cp.async.wait_all;|cp.async.wait_all; bar.sync 0;]]
        ld.shared.b32 %r0, [other]; // !""",
    ),
    "cp.async that arrives": (
        "in-flight",
        {},
        f"""{init(64)}
        cp.async.ca.shared.global [slot], [in], 4; // !
        [[mbarrier.arrive.shared.b64 _,|cp.async.mbarrier.arrive.noinc.shared.b64]] {BAR}; {wait()}
        ld.shared.b32 %r0, [other]; // !""",
    ),
    **{
        f"wgmma's {name}": (
            "in-flight",
            WARPGROUP,
            f"{FILL} {DESCRIBE} {FENCE}\n{WGMMA} // !\n{COMMIT} [[|{WAIT}]] bar.sync 0;\n{touch} // !\n{WAIT}",
        )
        for name, touch in {
            "accumulator read": "st.global.b32 [mine], %r1;",
            "accumulator read through a move": "mov.b32 %r9, %r1; add.f32 %r9, %r9, %r9;",
            "accumulator rewritten": "mov.b32 %r2, 0;",
            "register operand rewritten": "add.u32 %r5, t, 1;",
            "shared operand rewritten": "st.shared.b32 [slot], 0;",
        }.items()
    },
    "exit during a store": ("in-flight", {}, f"{FILL}\n{STORE} // !\n[[|cp.async.bulk.wait_group.read 0;]]\nret; // !"),
    "exit before a peer reads": (
        "in-flight",
        CLUSTER,
        f"""{FILL} {CLUSTER_SYNC} xor.b32 %r0, block, 1; mapa.shared::cluster.u32 %r0, slot, %r0;
        ld.shared::cluster.b32 %r0, [%r0]; // !
        [[|{CLUSTER_SYNC}]]
        ret; // !""",
    ),
    "remote store not waited for": (
        "in-flight",
        CLUSTER,
        f"""{init()} {CLUSTER_SYNC} {expect()} xor.b32 %r0, block, 1;
        mapa.shared::cluster.u32 %r1, slot, %r0; mapa.shared::cluster.u32 %r2, smem + 8192, %r0;
        st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r1], t, [%r2]; // !
        {CLUSTER_SYNC} [[|{wait()}]]
        ld.shared.b32 %r0, [other]; // !
        {wait()}""",
    ),
    "too many bytes expected": ("deadlock", {}, f"{init()} {expect('[[512|256]]')} {FETCH}\n{wait()} // !"),
    "too few arrivals": ("deadlock", {}, f"{init('[[65|64]]')} mbarrier.arrive.shared.b64 _, {BAR};\n{wait()} // !"),
    "different named barriers": ("deadlock", {}, "@low bar.sync 1, 64; // !\n@!low bar.sync [[2|1]], 64; // !"),
    "registers never freed": (
        "deadlock",
        {"block": 512},
        """setp.lt.u32 %p0, t, 128; @!%p0 setmaxnreg.dec.sync.aligned.u32 [[104|88]];
        @%p0 setmaxnreg.inc.sync.aligned.u32 232; // !""",
    ),
    "barrier never initialized": ("barrier-misuse", {}, f"[[|{init(64)}]]\nmbarrier.arrive.shared.b64 _, {BAR}; // !"),
    "over-arrival": ("barrier-misuse", {}, f"{init('[[1|64]]')}\nmbarrier.arrive.shared.b64 _, {BAR}; // !"),
    "too few bytes expected": (
        "barrier-misuse",
        {},
        f"{init()}\n{expect('[[256|512]]')} // !\n{FETCH}\n{FETCH.replace('[smem]', '[smem + 256]')} // !\n{wait()}",
    ),
    "phase that a waiter can miss": (
        "barrier-misuse",
        {},
        f"""{init()} {expect(0)}
        {wait()} // !
        [[|bar.sync 0;]] mov.u32 %r0, 0; idle: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 99; @%p0 bra idle;
        {expect(0)} // !""",
    ),
    "divergent barrier": (
        "barrier-misuse",
        {},
        "@first bra apart;\n[[bar|barrier]].sync 0; ret; // !\napart: [[bar|barrier]].sync 0; // !",
    ),
    "flag that nobody sets": (
        "livelock",
        TWO_BLOCKS,
        """@!first ret; @!leader red.global.add.u32 [out + [[4|0]] ], 1;
        again: ld.acquire.gpu.b32 %r0, [out]; // !
        setp.eq.u32 %p0, %r0, 0; @%p0 bra again;""",
    ),
    "endless loop": ("livelock", {}, "again: add.u32 t, t, [[0|1]]; setp.lt.u32 %p0, t, 200000; @%p0 bra again; // !"),
    "step limit": (
        "livelock",
        {"step_limit": 1000},
        "again: add.u32 t, t, 1; setp.lt.u32 %p0, t, [[9000|90]]; @%p0 bra again; // !",
    ),
    "trap": ("trap", {}, "setp.eq.u32 %p0, t, [[63|64]];\n@%p0 trap; // !"),
}


def module(body, broken):
    return kernel(PRELUDE + re.sub(r"\[\[(.*?)\|(.*?)\]\]", r"\1" if broken else r"\2", body), "out in")


def run(body, broken, **options):
    ptx = module(body, broken)
    source = np.arange(256, dtype=np.int32)
    source.flags.writeable = False
    options = {"grid": 1, "block": 64, "smem_bytes": 8200} | options
    marked = {number for number, line in enumerate(ptx.splitlines(), 1) if "// !" in line}
    return run_ptx(ptx, "main", args=[np.zeros(256, np.int32), source], **options), marked


@pytest.mark.parametrize("name", CASES)
def test_the_broken_kernel_is_reported_at_its_lines(name):
    kind, options, body = CASES[name]
    report, marked = run(body, broken=True, **options)
    assert (kind, marked) in [(f.kind, {line for _, line in f.locations}) for f in report.findings], str(report)


@pytest.mark.parametrize("name", CASES)
def test_the_repaired_kernel_is_clean(name):
    _, options, body = CASES[name]
    report, _ = run(body, broken=False, schedules=8, **options)
    assert not report.findings, str(report)


def test_a_deadlock_gives_the_arrivals_and_bytes():
    report, _ = run(CASES["too many bytes expected"][2], broken=True)
    assert "warps 0, 1 of block (0, 0, 0) wait for parity 0" in str(report)
    assert "1 of 1 arrivals and 256 of 512 bytes" in str(report)


def test_repeats_are_folded():
    report, _ = run(CASES["read after write"][2], broken=True, schedules=3)
    (finding,) = report.findings
    assert finding.count >= 3 * 64


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_wait_does_not_look_correct(waits):
    body = (
        f"{init()} {expect()} {FETCH} {wait() * waits} ld.shared.b32 %r0, [slot]; st.global.b32 [mine], %r0; {wait()}"
    )
    report, _ = run(body, broken=False)
    np.testing.assert_array_equal(report.outputs[0][:64], np.arange(64) if waits else -1)


def test_a_seed_reproduces_its_schedule():
    body = "atom.global.add.u32 %r0, [out + 1020], 1; st.global.b32 [mine], %r0;"
    orders = [run(body, False, block=128, seed=seed)[0].outputs[0].tobytes() for seed in (*range(1, 9), 1)]
    assert orders[0] == orders[-1] and len(set(orders)) > 2


def test_blocks_that_wait_for_one_that_cannot_start_are_told_so():
    body = """@!first ret; red.global.add.u32 [out], 1; mov.u32 %r1, %nctaid.x;
        again: ld.acquire.gpu.b32 %r0, [out]; setp.lt.u32 %p0, %r0, %r1; @%p0 bra again;"""
    assert not run(body, False, grid=132, smem_bytes=200_000)[0].findings
    assert "The device is full with 132 blocks" in str(run(body, False, grid=133, smem_bytes=200_000)[0])


@pytest.mark.parametrize(
    "access, stride, conflicts, uncoalesced",
    [("b32 %r1", 4, 0, 0), ("b32 %r1", 0, 0, 0), ("b32 %r1", 8, 1, 1), ("b16 %h1", 128, 31, 1), ("b64 %d1", 16, 2, 1)],
)
def test_traffic_is_counted_by_line(access, stride, conflicts, uncoalesced):
    body = f"""mov.u32 %r0, smem; mad.lo.u32 %r0, t, {stride}, %r0; mad.wide.u32 %d0, t, {min(stride, 32)}, in;
        ld.shared.{access}, [%r0]; // !
        ld.global.{access}, [%d0]; // !"""
    report, marked = run(body, False, block=32)
    shared, far = (report.traffic["<ptx>", line] for line in sorted(marked))
    assert (shared.shared_requests, shared.bank_conflicts) == (1, conflicts)
    assert (far.global_requests, far.uncoalesced) == (1, uncoalesced)
