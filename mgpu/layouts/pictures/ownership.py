"""The picture of which thread and register hold each element."""

from collections.abc import Sequence

import numpy as np

from mgpu.layouts.digits import FragmentedLayout, Layout
from mgpu.layouts.groups import WARP_SIZE
from mgpu.layouts.naming import describe, shape_text
from mgpu.layouts.pictures.elements import cropping, element_panel
from mgpu.layouts.pictures.picture import Panel, Picture, pastel

KEY = "Each cell is thread:registers. Each warp has a hue, and neighbouring lanes differ in shade."
_HUES = (0.58, 0.09, 0.36, 0.85, 0.48, 0.16, 0.72, 0.0)


class Holders:
    """The first thread, numbered in its block, and the slot that hold each element."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        if not layout.is_uniform:
            elements, places = np.unique(layout.table, return_index=True)
            self._places = places[elements >= 0]

    def __call__(self, flat: int) -> tuple[int, int]:
        member, slot = (0, 0) if self._layout.is_uniform else divmod(int(self._places[flat]), self._layout.slots)
        return self._layout.threads.members[member], slot

    def vector(self, flat: int) -> tuple[int, int]:
        """Returns the thread, and the number of the vector register."""
        thread, slot = self(flat)
        return thread, slot // self._layout.vector_length


def ownership_panel(title: str, layout: Layout) -> Panel:
    """Returns a grid with a cell for each vector register's part of a row."""
    holders = Holders(layout)

    def look(run: Sequence[int]) -> tuple[str, str]:
        (thread, first), (_, last) = holders(run[0]), holders(run[-1])
        slots = str(first) if first == last else f"{first}-{last}"
        return f"{thread}:{slots}", pastel(_HUES[thread // WARP_SIZE % len(_HUES)], (thread + thread // 4) % 4)

    return element_panel(title, layout.shape, holders.vector, look)


def _holdings(layout: Layout) -> str:
    threads = len(layout.threads)
    if layout.is_uniform:
        return f"All the elements are one value, which each of {threads} threads has."
    vectors = f", in vectors of {layout.vector_length}" if layout.vector_length > 1 else ""
    text = f"Each of {threads} threads holds {'' if layout.has_digits else 'up to '}{layout.slots}{vectors}."
    if not layout.has_replicas:
        return text
    copies = round(np.count_nonzero(layout.table >= 0) / layout.size)
    what = f"unfinished {layout.unreduced_operation}" if layout.unreduced_operation else "element"
    return f"{text} Each {what} is in {copies} threads, of which the first is shown."


def draw(layout: FragmentedLayout, shape: Sequence[int] | None = None) -> Picture:
    """Returns a picture of which thread and register hold each element. The default shape is the layout's least."""
    bound = layout.bind(layout.least_shape if shape is None else shape)
    notes = [f"{bound.size:,} elements. {_holdings(bound)}", KEY, *cropping(bound.shape)]
    return Picture(f"{describe(bound)}, {shape_text(bound.shape)}", notes, [ownership_panel("", bound)])
