"""The configurations that the kernel for integer weights can have, and the model that ranks them."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax

import mgpu
from mgpu.ops.gemm.cost_model import side_by_side
from mgpu.ops.gemm.problem import size_in_bytes
from mgpu.ops.gemm.quantized import QuantizedConfig, QuantizedKernel

_MOST_STAGES = 16
# A block with more than this in flight only crowds the memory's queues.
_RING_BYTES = 136 << 10
_RESERVED_BYTES = 4 << 10


@dataclasses.dataclass(frozen=True)
class Costs:
    """Cycles of a multiprocessor, estimated from an H200's times."""

    block: float = 5000
    splitting: float = 5000
    step: float = 300
    widened_weight: float = 0.02
    scaled_weight: float = 0.003
    product: float = 0.0005
    # Of all the multiprocessors together.
    memory_byte: float = 0.0004
    # The order of the norm in which memory and arithmetic combine.
    overlap: float = 6


_H200 = Costs()


def _candidates(x: Any, w: Any, scales: Any, target: Any) -> Iterator[QuantizedKernel]:
    (m, k), groups = x.shape, scales.shape[0]
    group, widest = k // groups, 256 * jax.dtypes.itemsize_bits(w.dtype) // 8
    sizes = {min(most, mgpu.ceil_div(m, 8) * 8) for most in (32, 64, 128, widest)}
    for tokens, across, turns, depth, splits in itertools.product(
        sorted(sizes), (1, 2), (1, 2, 3, 4), (64, 128, 256), (1, 2, 3, 4, 6, 8)
    ):
        kernel = QuantizedKernel(x, w, scales, QuantizedConfig(tokens, across, turns, depth, 1, splits))
        # The accumulator and a step's weights must leave a thread a few dozen other registers.
        accumulator = kernel.columns * tokens // mgpu.WARPGROUP_SIZE
        spare = min(255, 512 // (across * turns + 1)) - accumulator - kernel.columns * depth // 256 - 32
        if spare < 4 or across * turns > 4 or (splits > 1 and kernel.grid[0] > target.multiprocessors):
            continue
        if groups > 1 and (group % 16 or (group % depth and depth % group)):
            continue
        slot, free = size_in_bytes(kernel.slot()), target.shared_memory_bytes - _RESERVED_BYTES
        wanted = max(min(_MOST_STAGES, _RING_BYTES // slot), 3 * turns if turns < 3 else 2 * turns, 4)
        stages = min(wanted, (free - size_in_bytes(kernel.sums())) // slot) // turns * turns
        scales_sums = (groups == 1 or group >= depth) and 4 * tokens <= depth and spare >= accumulator
        if stages >= 2 * turns:
            config = dataclasses.replace(kernel.config, stages=stages, scales_sums=scales_sums)
            yield dataclasses.replace(kernel, config=config)


def estimated_cycles(kernel: QuantizedKernel, target: Any, costs: Costs = _H200) -> float:
    """Returns a rough time."""
    config, warpgroups = kernel.config, kernel.config.across * kernel.config.turns
    waves = mgpu.ceil_div(kernel.grid[0], target.multiprocessors)
    steps = mgpu.ceil_div(kernel.w.shape[0], config.depth * config.splits * config.turns) * warpgroups
    weights = steps * config.depth * kernel.columns
    widening = costs.widened_weight + (0 if config.scales_sums else costs.scaled_weight)
    shorter, longer = sorted((weights * widening, weights * config.tokens * costs.product))
    # The more warpgroups there are, the better one's widening overlaps another's products.
    busy = waves * (longer + (shorter + steps * costs.step) / warpgroups)
    reading = size_in_bytes(kernel.w) * costs.memory_byte
    both = side_by_side((busy, reading), costs.overlap)
    return float(both + waves * costs.block + (config.splits > 1) * costs.splitting)


def quantized_configs(x: Any, w: Any, scales: Any, target: Any) -> list[QuantizedConfig]:
    """Returns the configurations that fit a GPU and the groups, from the fastest."""
    kernels = sorted(_candidates(x, w, scales, target), key=lambda kernel: estimated_cycles(kernel, target))
    return [kernel.config for kernel in kernels]
