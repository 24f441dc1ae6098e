"""The sizes that go with a warpgroup, and the roles into which a block's warpgroups split."""

from collections.abc import Callable
from typing import Any

import mgpu

WARPS = mgpu.WARPGROUP_SIZE // mgpu.WARP_SIZE
# The rows of one wgmma, and each warp's share of them.
WGMMA_ROWS = 64
WARP_ROWS = WGMMA_ROWS // WARPS
# The bytes in a row of the shared tiles that the tensor cores read.
SWIZZLE = 128


def block_of(warpgroups: int) -> tuple[int, int, int]:
    """Returns the block to launch."""
    return warpgroups * mgpu.WARPGROUP_SIZE, 1, 1


def warp_in_group() -> Any:
    """Returns the calling warp's number within its warpgroup."""
    return mgpu.warp_idx() % WARPS


def split_roles(
    is_producer: Any, produce: Callable[[], None], consume: Callable[[], None], registers: tuple[int, int] | None
) -> None:
    """Runs one role in each warpgroup. With `registers`, a count for each role, producers hand theirs to consumers."""

    def as_producer() -> None:
        if registers:
            mgpu.set_max_registers(registers[0], action="decrease")
        produce()

    def as_consumer() -> None:
        if registers:
            mgpu.set_max_registers(registers[1], action="increase")
        consume()

    mgpu.if_else(is_producer, as_producer, as_consumer)
