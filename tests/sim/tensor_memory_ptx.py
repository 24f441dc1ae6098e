"""Pieces of PTX for small Blackwell kernels of 128 threads."""

from ptx_text import CLUSTER_SYNC, HEADER, kernel, vector, wait_on

# `lanes` is the address of column 0 in this warp's lanes, where a block's first allocation starts. `tile` describes
# rows of 32 bytes at `smem`, as 8 x 16-byte matrices that lie 128 bytes apart along k and 256 along the rows.
PRELUDE = """.reg .b32 lanes, block; .reg .b64 tile; .reg .pred first, low, leader, yes, no;
mov.u32 block, %ctaid.x; setp.eq.u32 first, t, 0; setp.lt.u32 low, t, 32; setp.eq.u32 leader, block, 0;
setp.eq.u32 yes, t, t; setp.ne.u32 no, t, t; and.b32 lanes, t, 96; shl.b32 lanes, lanes, 16;
mov.u64 tile, smem; and.b64 tile, tile, 0x3FFFF; shr.u64 tile, tile, 4; or.b64 tile, tile, 0x401000080000;
"""
SHARED_BYTES = 16384 + 64
BARRIER, SECOND_BARRIER, RESULT = (f"[smem + {16384 + offset}]" for offset in (0, 8, 16))
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
WAIT_LOAD, WAIT_STORE = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
WAIT_COMMIT, WAIT_FETCH = wait_on(BARRIER), wait_on(SECOND_BARRIER)


def module(body, parameters="out"):
    return kernel(PRELUDE + body, parameters).replace(HEADER, ".version 8.8\n.target sm_103a\n.address_size 64\n")


def allocate(columns=64, group=1):
    return f"@low tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 {RESULT}, {columns};"


def release(columns=64, group=1):
    return f"@low tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 lanes, {columns};"


def with_tensor_memory(body, group=1):
    barriers = " ".join(f"@first mbarrier.init.shared.b64 {at}, 1;" for at in (BARRIER, SECOND_BARRIER))
    return f"{allocate(64, group)} {barriers} {CLUSTER_SYNC}\n{body}\n{CLUSTER_SYNC} {release(64, group)}"


def commit(guard="first", group=1):
    opcode = f"tcgen05.commit.cta_group::{group}.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
    return f"mov.b16 %h0, {2**group - 1}; @{guard} {opcode} {BARRIER}, %h0;"


def fetch(size):
    """Starts to copy `in` to `smem`."""
    return (
        f"@first mbarrier.arrive.expect_tx.shared.b64 _, {SECOND_BARRIER}, {size}; "
        f"@first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [in], "
        f"{size}, {SECOND_BARRIER};"
    )


def load(column=0, count=1):
    return f"tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {vector(0, count)}, [lanes + {column}];"


def store(column=0, count=1):
    return f"tcgen05.st.sync.aligned.32x32b.x{count}.b32 [lanes + {column}], {vector(0, count)};"


def instruction_descriptor(m=128, n=16, a=0, b=0, d=1, more=0):
    return m >> 4 << 24 | n >> 3 << 17 | b << 10 | a << 7 | d << 4 | more
