"""The dialect's attributes. Each is `#mgpu.name<JSON>`, which MLIR prints and parses without knowing it."""

import dataclasses
import enum
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mgpu.ir.bindings import Attribute, ir
from mgpu.layouts import (
    WARPGROUP,
    Axis,
    Digit,
    FragmentedLayout,
    Layout,
    Replicated,
    TiledLayout,
    Tiling,
    Unreduced,
    WGSplatFragLayout,
    WGStridedFragLayout,
)
from mgpu.layouts.memory import NO_SWIZZLE, checked_swizzle
from mgpu.layouts.tensor_memory import TMEMLayout


class SwizzlingMode(enum.IntEnum):
    """How many bytes of each row of shared memory a swizzle permutes."""

    kNoSwizzle = 16
    k32ByteSwizzle = 32
    k64ByteSwizzle = 64
    k128ByteSwizzle = 128


class Dimension(enum.IntEnum):
    """An axis of the cluster."""

    x = 0
    y = 1
    z = 2


class TMAReduction(enum.Enum):
    """How `async_store` combines its data with what global memory holds."""

    Add = "add"
    Min = "min"
    Max = "max"
    Inc = "inc"
    Dec = "dec"
    And = "and"
    Or = "or"
    Xor = "xor"
    Umin = "umin"
    Umax = "umax"
    Smin = "smin"
    Smax = "smax"


_RECORDS = {
    cls.__name__: cls
    for cls in (
        Digit,
        Layout,
        Replicated,
        Unreduced,
        Tiling,
        TiledLayout,
        TMEMLayout,
        WGSplatFragLayout,
        WGStridedFragLayout,
    )
}


def _make(name: str, data: Any) -> Attribute:
    return ir.Attribute.parse(f"#mgpu.{name}<{json.dumps(data, default=_encode)}>")


def check_is_tile_layout(layout: Layout) -> None:
    """Refuses the layouts that only lane-level code can use."""
    if layout.threads != WARPGROUP or not layout.has_digits:
        raise ValueError("A tile has a regular layout over a warpgroup. Convert this array with to_layout first.")


def _encode(value: Any) -> Any:
    if isinstance(value, Axis):
        return {"Axis": [value.value]}
    names = [field.name for field in dataclasses.fields(value)]
    if isinstance(value, Layout):
        check_is_tile_layout(value)
        names.remove("threads")
    return {type(value).__name__: [getattr(value, name) for name in names]}


def _decode(data: Any) -> Any:
    if isinstance(data, dict):
        ((name, fields),) = data.items()
        return (Axis if name == "Axis" else _RECORDS[name])(*_decode(fields))
    return tuple(map(_decode, data)) if isinstance(data, list) else data


@functools.lru_cache(maxsize=1024)
def _read(text: str, name: str) -> Any:
    """Returns what an attribute of this name holds, or None for any other attribute."""
    opening = f"#mgpu.{name}<"
    try:
        return _decode(json.loads(text[len(opening) : -1])) if text.startswith(opening) else None
    except (KeyError, TypeError, json.JSONDecodeError):
        raise ValueError(f"{text} is not a well-formed #mgpu.{name} attribute.") from None


def to_layout_attr(layout: FragmentedLayout | Attribute) -> Attribute:
    """Returns a layout as an attribute. The dialect's builders take either."""
    if isinstance(layout, FragmentedLayout):
        return _make("layout", layout)
    from_layout_attr(layout)
    return layout


def from_layout_attr(attr: Attribute) -> FragmentedLayout:
    """Inverts `to_layout_attr`."""
    layout = _read(str(attr), "layout")
    if not isinstance(layout, FragmentedLayout):
        raise TypeError(f"Expected a layout, such as mgpu.WGMMA_LAYOUT, and got {attr}.")
    return layout


class TileTransformAttr:
    """Says that a buffer's last dimensions are stored as tiles."""

    @staticmethod
    def get(tiling: Sequence[int]) -> Attribute:
        """Returns the attribute for tiles of this shape."""
        if not tiling or min(tiling) < 1:
            raise ValueError(f"A tile needs at least one dimension, and positive sizes: got {tuple(tiling)}.")
        return _make("tile", [int(size) for size in tiling])


class SwizzleTransformAttr:
    """Says that a buffer is swizzled."""

    @staticmethod
    def get(swizzle: int) -> Attribute:
        """Returns the attribute for a swizzle of 16 (none), 32, 64 or 128 bytes."""
        return _make("swizzle", checked_swizzle(swizzle))


class Transforms(NamedTuple):
    """How a buffer of shared memory is stored."""

    tiling: tuple[int, ...] = ()
    swizzle: int = NO_SWIZZLE

    @classmethod
    def from_attr(cls, attrs: Iterable[Attribute]) -> "Transforms":
        """Reads a list of at most one tile and one swizzle attribute."""
        texts = [str(attr) for attr in attrs]
        tiles, swizzles = ([x for text in texts if (x := _read(text, name))] for name in ("tile", "swizzle"))
        if len(tiles) > 1 or len(swizzles) > 1 or len(tiles) + len(swizzles) != len(texts):
            raise ValueError(f"Transforms are one TileTransformAttr, one SwizzleTransformAttr or both, not {texts}.")
        return cls(*tiles or [()], *swizzles)

    def to_attr(self) -> Attribute:
        """Inverts `from_attr`."""
        tile = [TileTransformAttr.get(self.tiling)] if self.tiling else []
        return ir.ArrayAttr.get(tile + ([SwizzleTransformAttr.get(self.swizzle)] if self.swizzle != NO_SWIZZLE else []))

    def __str__(self) -> str:
        storage = f"tiles of {self.tiling}" if self.tiling else "row-major order"
        return f"{storage} with {f'a {self.swizzle}-byte' if self.swizzle != NO_SWIZZLE else 'no'} swizzle"
