"""The arguments of `mgpu layout`."""

import argparse
import dataclasses
import math
import pathlib

from mgpu import layouts
from mgpu.ir import targets, types
from mgpu.lang.array.addressing import load_matrices, store_matrices
from mgpu.layouts.arithmetic import divides
from mgpu.layouts.memory import SWIZZLES
from mgpu.layouts.naming import NAMED, describe, shape_text
from mgpu.layouts.radix import Shape
from mgpu.runtime import devices
from mgpu.tools import figures, files, spelling
from mgpu.tools.layout import names, views

_TILE_ROWS = 8


def _picture_path(text: str) -> pathlib.Path:
    path = files.output_path(text, (".svg", ".png"))
    return path if path.suffix.lower() == ".svg" else figures.output_path(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds one or two layouts, and what they hold."""
    parser.add_argument("source", nargs="?", metavar="NAME", help="a layout, or FILE.py:NAME; without one, lists them")
    parser.add_argument("other", nargs="?", metavar="OTHER", help="a second layout, to draw the conversion to it")
    parser.add_argument("--shape", type=spelling.shape, help="such as 64x32 (default: the least that fits)")
    parser.add_argument("--dtype", type=spelling.dtype, default="bf16", help="the elements' type (default: bf16)")
    parser.add_argument("--target", type=spelling.target, help="whose instructions plans may use")
    parser.add_argument("-o", "--output", type=_picture_path, metavar="FILE", help="write .svg or .png")
    banks = parser.add_argument_group("shared memory")
    banks.add_argument("--banks", action="store_true", help="draw the conflicts of a load from row-major shared memory")
    banks.add_argument("--store", action="store_true", help="draw those of a store")
    text = "keep it in tiles of 8 rows by this many bytes, swizzled"
    banks.add_argument("--swizzle", type=spelling.positive, choices=SWIZZLES, help=text)
    banks.add_argument(
        "--scratch", type=spelling.count, metavar="BYTES", help="what a conversion may use (default: all)"
    )
    parser.set_defaults(run=_run)


def _memory(shape: Shape, bits: int, swizzle: int | None) -> layouts.Memory:
    size, columns = math.prod(shape), 8 * (swizzle or 0) // bits
    if not swizzle:
        return layouts.Memory(((size, 1),), bits, shared=True)
    if not divides((_TILE_ROWS, columns), shape):
        raise ValueError(f"That swizzle needs a multiple of {_TILE_ROWS}x{columns}, not {shape_text(shape)}.")
    tile, band = _TILE_ROWS * columns, _TILE_ROWS * shape[-1]
    digits = layouts.Memory.digits_of(
        (size // band, _TILE_ROWS, shape[-1] // columns, columns), (band, columns, tile, 1)
    )
    return layouts.Memory(digits, bits, shared=True, swizzle=swizzle)


def _least_shape(spellings: list[layouts.FragmentedLayout], columns: int) -> Shape:
    shapes = [layout.least_shape for layout in spellings] + [(_TILE_ROWS, columns)] * bool(columns)
    rank = max(map(len, shapes))
    return tuple(math.lcm(*sizes) for sizes in zip(*((1,) * (rank - len(x)) + x for x in shapes), strict=True))


def _bind(name: str, layout: layouts.FragmentedLayout, shape: Shape) -> layouts.Layout:
    tile = layout.least_shape
    if not divides(tile, shape):
        raise ValueError(f"{name} needs a shape that ends in multiples of {shape_text(tile)}, not {shape_text(shape)}.")
    return layout.bind(shape)


def _picture(options: argparse.Namespace, target: targets.Target) -> layouts.Picture:
    bits = types.dtype_bitwidth(options.dtype)
    given = [name for name in (options.source, options.other) if name]
    spellings = [names.resolve(name, options.shape, options.dtype, bits) for name in given]
    shape = options.shape or _least_shape(spellings, 8 * (options.swizzle or 0) // bits)
    bound = [_bind(name, layout, shape) for name, layout in zip(given, spellings, strict=True)]
    picture = _draw(options, target, *bound)
    for name, layout in zip(given, bound, strict=True):
        if describe(layout) not in NAMED:  # Its digits say less than the user's name for it.
            picture = dataclasses.replace(picture, title=picture.title.replace(describe(layout), name, 1))
    return picture


def _draw(
    options: argparse.Namespace, target: targets.Target, first: layouts.Layout, *others: layouts.Layout
) -> layouts.Picture:
    shape, bits = first.shape, types.dtype_bitwidth(options.dtype)
    has_banks = options.banks or options.store or options.swizzle
    if (others and has_banks) or (not others and options.scratch is not None):
        raise ValueError("--banks, --store and --swizzle go with one layout, and --scratch with two.")
    if others:
        room = target.shared_memory_bytes if options.scratch is None else options.scratch
        scratch = layouts.Scratch(room, loads=load_matrices(), stores=store_matrices())
        return layouts.draw_conversion(first, others[0], bits, scratch)
    if not has_banks:
        return layouts.draw(first)
    if math.prod(shape) * bits > 8 * target.shared_memory_bytes:
        raise ValueError(f"That shape does not fit the {target.shared_memory_bytes:,} bytes of shared memory.")
    memory, stores = _memory(shape, bits, options.swizzle), () if first.has_replicas else store_matrices()
    matrices = stores if options.store else load_matrices()
    plan = layouts.plan_transfer(first, memory, matrices=matrices, stagger=True)
    return layouts.draw_banks(first, memory, plan, options.store)


def _run(options: argparse.Namespace) -> None:
    if not options.source:
        if options.output or options.shape:
            raise ValueError("Name a layout to draw, as in `mgpu layout wgmma`. `mgpu layout` lists them.")
        print(names.listing())
        return
    target = targets.TARGETS[options.target] if options.target else devices.current_target()
    with targets.tracing_for(target):
        picture = _picture(options, target)
    if options.output:
        views.save(picture, options.output)
        print(f"Wrote {options.output}.")
    else:
        views.show(picture)
