"""Mixed-radix digits, and counting with them. `digits.py` says how they make a layout."""

import dataclasses
import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Table = np.ndarray[Any, np.dtype[np.int64]]
Flags = np.ndarray[Any, np.dtype[np.bool_]]


class Axis(enum.Enum):
    """Where a digit lives. A UNIFORM digit lives nowhere: the elements along it are equal and stored once."""

    ELEMENT = "element"
    REGISTER = "register"
    THREAD = "thread"
    UNIFORM = "uniform"


@dataclasses.dataclass(frozen=True)
class Digit:
    """`size` positions of a hardware axis, each `stride` further along the flat index."""

    size: int
    axis: Axis
    stride: int
    partial: bool = False

    @property
    def end(self) -> int:
        """The stride of the next more significant digit of the flat index."""
        return self.size * self.stride


class Straddle(ValueError):
    """A digit lies across a boundary, such as the end of a row, and cannot be split there."""


def offsets(digits: Iterable[Digit]) -> Table:
    """Returns the flat offset of every position that `digits` count, the first digit fastest."""
    result = np.zeros(1, np.int64)
    for digit in digits:
        result = (np.arange(digit.size)[:, None] * digit.stride + result).ravel()
    return result


def row_major_strides(shape: Sequence[int]) -> Shape:
    """Returns the step that each dimension makes in the flat index."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def prime_factors(number: int) -> list[int]:
    """Returns a number's prime factors, smallest first."""
    prime = next((p for p in range(2, math.isqrt(number) + 1) if number % p == 0), number)
    return [prime, *prime_factors(number // prime)] if number > 1 else []


def prime_digits(digit: Digit) -> Iterator[Digit]:
    """Splits a digit into digits of prime size, the smallest fastest."""
    stride = digit.stride
    for prime in prime_factors(digit.size):
        yield Digit(prime, digit.axis, stride, digit.partial)
        stride *= prime


def mixed_radix(values: Table) -> list[tuple[int, int]] | None:
    """Inverts `offsets`: returns each digit's size and stride, or None if no digits count from `values[0]` so."""
    digits: list[tuple[int, int]] = []
    while len(values) > 1:
        stride, primes = int(values[1] - values[0]), prime_factors(len(values))
        size = next((prime for prime in primes if (np.diff(values.reshape(-1, prime)) == stride).all()), None)
        if size is None:
            return None
        if digits and math.prod(digits[-1]) == stride:
            digits[-1] = (digits[-1][0] * size, digits[-1][1])
        else:
            digits.append((size, stride))
        values = values[::size]
    return digits


def split_digits(digits: Iterable[Digit], boundaries: Iterable[int]) -> tuple[Digit, ...]:
    """Splits digits so that none lies across any of these strides."""
    result = list(digits)
    for boundary in boundaries:
        for position, digit in enumerate(result):
            if digit.stride < boundary < digit.end:
                if boundary % digit.stride or digit.end % boundary:
                    raise Straddle(f"{digit} cannot be split at stride {boundary}.")
                low = Digit(boundary // digit.stride, digit.axis, digit.stride)
                result[position : position + 1] = [low, Digit(digit.end // boundary, digit.axis, boundary)]
                break
    return tuple(result)


def merged(digits: Sequence[Digit]) -> tuple[Digit, ...]:
    """Returns digits in their normal form: grouped by axis, with neighbours joined and none of size 1."""
    result: list[Digit] = []
    for digit in (d for axis in Axis for d in digits if d.axis is axis and d.size != 1):
        last = result[-1] if result else None
        if last and (last.axis, last.end, last.partial) == (digit.axis, digit.stride, digit.partial):
            result[-1] = dataclasses.replace(last, size=last.size * digit.size)
        else:
            result.append(digit)
    return tuple(result)
