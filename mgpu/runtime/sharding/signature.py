"""Which dimensions of a function's arrays are split together, and over which axes of a mesh."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from mgpu.ir import errors

# A name for each dimension of an array, or None if it stays whole.
Dims = tuple[str | None, ...]
# The mesh axes that split the dimensions of each name.
Split = Mapping[str, tuple[Any, ...]]

_TERM = re.compile(r"(\.\.\.)?(\s*\b\w+\b)*")


@dataclasses.dataclass(frozen=True)
class Rule:
    """The words of each argument and of each result in a rule such as `"... m k, k n -> ... m n"`."""

    arguments: tuple[str, ...]
    results: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Rule":
        """Reads a rule, or refuses it."""
        sides = [tuple(term.strip() for term in side.split(",")) for side in text.split("->")]
        if len(sides) != 2 or not all(_TERM.fullmatch(term) for side in sides for term in side):
            raise ValueError(f'{text!r} is not a rule. Name each dimension, as in "... m k, k n -> ... m n".')
        for term in sides[0] + sides[1]:
            if len(set(names := [name for name in term.split() if name != "_"])) < len(names):
                raise ValueError(f"{term!r} names two dimensions alike. Write `_` for one that stays whole.")
        return cls(*sides)

    def signature(self, arguments: Sequence[Any], results: Any) -> "Signature":
        """Applies the rule to pytrees of arrays. A term holds for each array of its pytree."""
        results = results if len(self.results) > 1 and isinstance(results, (tuple, list)) else [results]
        with errors.user_errors():
            return Signature(_named(self.arguments, arguments, "arguments"), _named(self.results, results, "results"))


def _named(terms: Sequence[str], trees: Sequence[Any], role: str) -> tuple[Dims, ...]:
    if len(terms) != len(trees):
        raise TypeError(f"The rule describes {len(terms)} {role}, and there are {len(trees)}.")
    pairs = zip(terms, trees, strict=True)
    return tuple(_dims(term, array.shape) for term, tree in pairs for array in jax.tree.leaves(tree))


def _dims(term: str, shape: tuple[int, ...]) -> Dims:
    names = term.removeprefix("...").split()
    leading = len(shape) - len(names)
    if leading < 0 or (leading and not term.startswith("...")):
        raise ValueError(f"The rule says {term!r} of an array of shape {shape}. Name each of its dimensions.")
    names = [f"...{position}" for position in range(leading, 0, -1)] + names
    return tuple(None if name == "_" or size <= 1 else name for name, size in zip(names, shape, strict=True))


@dataclasses.dataclass(frozen=True)
class Signature:
    """The names of the dimensions of a function's flattened operands and results."""

    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]

    def batched(self, is_mapped: Sequence[bool]) -> "Signature":
        """Returns the signature under `jax.vmap`."""
        taken = set(itertools.chain(*self.operands, *self.results))
        name = next(name for number in itertools.count() if (name := f"batch {number}") not in taken)
        operands = tuple((name,) * mapped + dims for mapped, dims in zip(is_mapped, self.operands, strict=True))
        return Signature(operands, tuple((name, *dims) for dims in self.results))

    def unsummed_results(self) -> list[int]:
        """Returns the positions of the results that no split leaves as partial sums."""
        names = set(itertools.chain(*self.operands)) - {None}
        return [position for position, dims in enumerate(self.results) if names <= set(dims)]

    def parts(self, arrays: Sequence[Any]) -> dict[str, int]:
        """Returns the most parts that each name can be split into. `arrays` are the operands, then the results."""
        parts: dict[str, int] = {name: 0 for dims in self.operands for name in dims if name}
        for dims, array in zip(self.operands + self.results, arrays, strict=True):
            for name, size in zip(dims, array.shape, strict=True):
                if name in parts:
                    parts[name] = math.gcd(parts[name], size)
        return parts

    def split(self, arrays: Sequence[Any], specs: Sequence[PartitionSpec], axis_sizes: Mapping[Any, int]) -> Split:
        """Returns a split that leaves the operands and results where `specs` has them, as far as they agree."""
        wishes = [
            (name, axes if isinstance(axes, tuple) else (axes,))
            for dims, spec in zip(self.operands + self.results, specs, strict=True)
            for name, axes in zip(dims, spec, strict=False)
            if name and axes
        ]
        split, parts, free = dict[str, tuple[Any, ...]](), self.parts(arrays), set(axis_sizes)
        # Those that need no sum afterwards come first.
        for name, axes in sorted(wishes, key=lambda wish: any(wish[0] not in dims for dims in self.results)):
            while axes and (set(axes) - free or parts.get(name, 1) % math.prod(axis_sizes[axis] for axis in axes)):
                axes = axes[:-1]
            if axes and name not in split:
                split[name], free = axes, free - set(axes)
        return split


def spec_of(dims: Dims, split: Split) -> PartitionSpec:
    """Returns how a split lays out one array."""
    return PartitionSpec(*(split.get(name) if name else None for name in dims))


def summed_axes(dims: Dims, split: Split) -> tuple[Any, ...]:
    """Returns the mesh axes along which each device has only a partial sum of a result."""
    return tuple(axis for name, axes in split.items() if name not in dims for axis in axes)
