"""Nested tilings of a shape."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from mgpu.layouts.radix import Shape


class Part(NamedTuple):
    """One dimension of a tiled shape: `size` steps of `step` along the logical dimension `dim`."""

    dim: int
    step: int
    size: int


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Tiles applied in turn, each to the trailing dimensions that the one before left.

    A tile divides the dimensions it covers and is appended to them: (64, 8) makes (128, 16) into (2, 2, 64, 8).
    """

    tiles: tuple[Shape, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "tiles", tuple(tuple(tile) for tile in self.tiles))
        if any(not tile or min(tile) < 1 for tile in self.tiles):
            raise ValueError(f"Each tile needs at least one dimension, and positive sizes: got {self.tiles}.")
        for outer, inner in zip(self.tiles, self.tiles[1:], strict=False):
            if len(inner) > len(outer):
                raise ValueError(f"The tile {inner} has more dimensions than {outer}, which it subdivides.")

    def parts(self, shape: Sequence[int]) -> list[Part]:
        """Returns the dimensions that tiling gives `shape`."""
        parts = [Part(dim, 1, size) for dim, size in enumerate(shape)]
        for tile in self.tiles:
            covered = parts[-len(tile) :]
            if len(covered) < len(tile) or any(part.size % size for part, size in zip(covered, tile, strict=True)):
                raise ValueError(
                    f"The tiling {self.tiles} does not fit shape {tuple(shape)}: the trailing dimensions "
                    f"{tuple(part.size for part in covered)} must be multiples of {tile}."
                )
            pairs = list(zip(covered, tile, strict=True))
            parts[-len(tile) :] = [Part(part.dim, size, part.size // size) for part, size in pairs]
            parts += [Part(part.dim, 1, size) for part, size in pairs]
        return parts

    def tile_shape(self, shape: Sequence[int]) -> Shape:
        """Returns the tiled shape."""
        return tuple(part.size for part in self.parts(shape))

    def untile_shape(self, shape: Sequence[int]) -> Shape:
        """Inverts `tile_shape`."""
        shape = tuple(shape)
        for tile in reversed(self.tiles):
            rank = len(tile)
            counts = shape[-2 * rank : -rank]
            shape = (*shape[: -2 * rank], *(count * size for count, size in zip(counts, tile, strict=True)))
        return shape

    def remove_dimension(self, dim: int) -> "Tiling":
        """Returns the tiling without one dimension of its first tile."""
        from_end = dim - len(self.tiles[0])
        tiles = (tuple(size for i, size in enumerate(tile, -len(tile)) if i != from_end) for tile in self.tiles)
        return Tiling(tuple(tile for tile in tiles if tile))

    def canonicalize(self) -> "Tiling":
        """Returns the tiling without the tiles, and leading dimensions of tiles, that divide nothing."""
        kept: list[Shape] = []
        for outer, tile in reversed(list(zip(self.tiles, self.tiles[1:], strict=False))):
            if tile == outer[-len(tile) :]:
                continue
            needed_rank = len(kept[0]) if kept else 1
            while len(tile) > needed_rank and tile[0] == outer[-len(tile)]:
                tile = tile[1:]
            kept.insert(0, tile)
        return Tiling((*self.tiles[:1], *kept))
