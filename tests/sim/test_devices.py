"""The simulator knows nothing of mgpu, so it has its own table of devices. That agrees with mgpu's targets."""

import re

import numpy as np
import pytest
from launches import Launch
from ptx_text import kernel

from mgpu.ir.targets import TARGETS

pytestmark = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def launch(target, body, **shape):
    return Launch(kernel(body).replace("sm_90a", target.name), [np.zeros(1, np.uint32)], **shape)


def test_multiprocessors(target):
    (count,) = launch(target, "mov.u32 %r0, %nsmid; st.global.u32 [out], %r0;").outputs()
    assert count == target.multiprocessors


def test_shared_memory(target):
    launch(target, "", smem_bytes=target.shared_memory_bytes).outputs()
    with pytest.raises(ValueError, match=f"the limit is {target.shared_memory_bytes}$"):
        launch(target, "", smem_bytes=target.shared_memory_bytes + 1).simulate()


@pytest.mark.parametrize("threads", [32, 256])
def test_resident_blocks(target, threads):
    spin = "setp.ne.u32 %p0, t, 0; again: @%p0 ret; ld.volatile.global.u32 %r0, [out]; bra again;"
    report = launch(target, spin, grid=(10_000,), block=(threads,)).simulate()
    resident = int(re.search(r"The device is full with (\d+) blocks", str(report))[1])
    assert resident == target.multiprocessors * min(target.resident_blocks, target.resident_threads // threads)
