"""The fences that carry the order of tcgen05's work across a barrier. Other targets have no need of them."""

from mgpu.ir import ptx, targets
from mgpu.lang.threads import ThreadSubset, synchronize


def before_thread_sync(*, sync_threads: bool, scope: ThreadSubset = ThreadSubset.WARPGROUP) -> None:
    """Orders the thread's tcgen05 work before its next arrival. `sync_threads` lets one thread arrive for all."""
    if targets.has("tcgen05"):
        ptx.emit("tcgen05.fence::before_thread_sync;")
    if sync_threads:
        synchronize(scope)


def after_thread_sync() -> None:
    """Orders the thread's next tcgen05 work after its last wait."""
    if targets.has("tcgen05"):
        ptx.emit("tcgen05.fence::after_thread_sync;")


def meet_in_order() -> None:
    """Waits for the warpgroup, with each thread's earlier tcgen05 work ordered before every thread's later work."""
    before_thread_sync(sync_threads=True)
    after_thread_sync()
