"""What the scripts in this folder share. It leaves mgpu unimported, for the processes that time a peer alone."""

import sys
from collections.abc import Callable, Mapping

import jax


def require_gpu() -> str:
    """Returns the GPU's name, or ends the script."""
    if jax.default_backend() != "gpu":
        sys.exit("This benchmark needs a GPU, and JAX has none. `mgpu doctor` says what is missing.")
    return jax.devices()[0].device_kind


def in_turns(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Returns each side's measurement in each round. The order flips every round, so that drift favours none."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in sorted(sides, reverse=bool(turn % 2)):
            times[name].append(sides[name]())
    return times
