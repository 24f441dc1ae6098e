"""How a benchmark is described."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

Shape = tuple[int, ...]

# The share of the largest result by which rounding to 16 bits, once by each side, can set them apart.
TOLERANCE = 2**-6
HALF_DTYPES = ("bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Case:
    """One problem, with mgpu's function and the peer's. Both take the same arrays, and return pytrees of arrays."""

    # The shapes of the normal random arrays that the inputs are, or are made from.
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    # Operations or bytes, as the workload's unit says.
    work: int
    _: dataclasses.KW_ONLY
    # Turns the random arrays into the inputs, untimed.
    prepare: Callable[..., Sequence[jax.Array]] | None = None
    # What mgpu's result must equal, where the peer computes something else.
    reference: Callable[..., Any] | None = None
    tolerance: float = TOLERANCE


@dataclasses.dataclass(frozen=True)
class Workload:
    """A family of cases. `build(shape, dtype, **switches)` makes one."""

    build: Callable[..., Case]
    dimensions: str  # How a shape is spelled.
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    switches: dict[str, str]  # Each keyword of `build`, and its help.
    peer: str
    peer_kernels: str  # A regular expression for the names of the peer's kernels.
    unit: str = "TFLOP/s"  # Or "TB/s".
