"""Measuring a kernel against its peer on a GPU, fairly."""

import dataclasses
import math
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mgpu.runtime import activity
from mgpu.tools.workloads import Case, Workload

# Over twice the L2 cache of an H200 or a B200, so that no launch finds its inputs there.
_ROTATED_BYTES = 256 << 20
_MOST_COPIES = 64
_LAUNCHES_IN_A_TURN = 8
# The share of the largest result by which rounding to 16 bits, once by each side, can set them apart.
TOLERANCE = 2**-6


class BenchmarkError(RuntimeError):
    """A measurement that would mislead."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The milliseconds of one call by each side, in each round."""

    ours: list[float]
    peer: list[float]
    peer_kernels: tuple[str, ...]

    @property
    def speedups(self) -> list[float]:
        """The peer's time over mgpu's, in each round."""
        return [peer / ours for ours, peer in zip(self.ours, self.peer, strict=True)]


def teraflops(case: Case, milliseconds: Sequence[float]) -> float:
    """Returns the rate of the median round."""
    return case.flops / statistics.median(milliseconds) / 1e9


def random_inputs(case: Case, seed: int = 0) -> list[jax.Array]:
    """Returns standard normal inputs. Zeros or small integers would draw less power, and so run faster."""
    keys = jax.random.split(jax.random.key(seed), len(case.inputs))
    return [jax.random.normal(key, x.shape, x.dtype) for key, x in zip(keys, case.inputs, strict=True)]


@jax.jit
def relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """Returns the largest difference, as a share of the largest expected value."""
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.abs(actual - expected).max() / jnp.abs(expected).max()


def compare(workload: Workload, case: Case, rounds: int) -> Comparison:
    """Checks that the two sides agree, then times them in turns, swapping who goes first."""
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in case.inputs)
    copies = [random_inputs(case, seed) for seed in range(min(_MOST_COPIES, math.ceil(_ROTATED_BYTES / size)))]
    error = float(relative_error(case.ours(*copies[0]), case.peer(*copies[0])))
    if not error <= TOLERANCE:
        raise BenchmarkError(f"mgpu and {workload.peer} differ by {error:.3g} of the largest value: a wrong result.")
    jax.block_until_ready(copies)
    times: tuple[list[float], list[float]] = ([], [])
    peer_kernels: set[str] = set()
    with activity.recording(detach=False) as collect:
        collect()
        for turn in range(2 * (rounds + 1)):
            side = (turn + turn // 2) % 2
            inputs = [copies[(turn * _LAUNCHES_IN_A_TURN + i) % len(copies)] for i in range(_LAUNCHES_IN_A_TURN)]
            _launch((case.ours, case.peer)[side], inputs)
            spans = collect()
            times[side].append(sum(ms for _, ms in spans) / _LAUNCHES_IN_A_TURN)
            peer_kernels.update(name for name, _ in spans if side)
    if not any(re.search(workload.peer_kernels, name) for name in peer_kernels):
        raise BenchmarkError(f"XLA did not call {workload.peer} for this shape: it ran {sorted(peer_kernels)}.")
    return Comparison(times[0][1:], times[1][1:], tuple(sorted(peer_kernels)))  # The first round warms up.


def _launch(function: Callable[..., Any], inputs: Sequence[Sequence[jax.Array]]) -> None:
    for arguments in inputs:
        result = function(*arguments)
    result.block_until_ready()
