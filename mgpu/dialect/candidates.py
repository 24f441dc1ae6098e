"""The layouts that inference considers for each shape, and what converting between them costs."""

from mgpu.ir import types
from mgpu.ir.bindings import Type
from mgpu.lang.array.addressing import load_matrices, store_matrices
from mgpu.layouts import FragmentedLayout, Layout, Scratch, coalesced_layout, plan_convert
from mgpu.layouts.convert import ConvertPlan
from mgpu.layouts.radix import Shape

_MOST_CANDIDATES = 8


class Candidates:
    """A few layouts for each shape in a program: the pinned ones, a coalesced one, and what ops make of those."""

    def __init__(self, scratch_bytes: int) -> None:
        self._scratch_bytes = scratch_bytes
        self._layouts: dict[Shape, dict[Layout, None]] = {}
        self._spellings: dict[FragmentedLayout, None] = {}
        self.count = 0

    def of(self, tile: Type) -> list[Layout]:
        """Returns the candidates for a tile."""
        shape = tuple(tile.shape)
        for spelling in self._spellings:
            if spelling.suits(shape):
                self.offer(spelling.bind(shape))
        self.offer(self.default(tile), always=True)
        return list(self._layouts[shape])

    @staticmethod
    def default(tile: Type) -> Layout:
        """Returns the candidate that every tile has."""
        return coalesced_layout(tile.shape, types.stored_bits(tile.element_type))

    def pin(self, layout: FragmentedLayout, tile: Type) -> Layout:
        """Binds a layout that an op insists on, and makes it a candidate for every shape that it fits."""
        self._spellings[layout] = None
        bound = layout.bind(tile.shape)
        self.offer(bound, always=True)
        return bound

    def offer(self, layout: Layout, always: bool = False) -> None:
        """Adds a candidate, if its shape has room for more."""
        known = self._layouts.setdefault(layout.shape, {})
        holds_anything = not layout.is_uniform or layout.size == 1
        if holds_anything and layout not in known and (always or len(known) < _MOST_CANDIDATES):
            known[layout] = None
            self.count += 1

    def scratch(self, at_most: int) -> Scratch:
        """Returns the shared memory that one warpgroup's plans can count on, up to a size."""
        return Scratch(min(at_most, self._scratch_bytes), loads=load_matrices(), stores=store_matrices())

    def conversion(self, source: Layout, target: Layout, bits: int, what: str = "This conversion") -> ConvertPlan:
        """Plans a conversion, or raises ValueError if there is none or no shared memory left for it."""
        return plan_convert(source, target, bits, self.scratch(source.size * max(bits, 8) // 8), what)
