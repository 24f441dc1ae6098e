"""Strategies for shapes, layouts, element types and arrays. Each shrinks towards the plainest case."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from mgpu.ir import types
from mgpu.layouts import Axis, Digit, Layout, Replicated, ThreadGroup, TiledLayout, Tiling, WGStridedFragLayout
from mgpu.layouts.arithmetic import ceil_div
from mgpu.layouts.digits import MAX_SLOTS, FragmentedLayout
from mgpu.layouts.groups import WARPGROUP_SIZE
from mgpu.layouts.radix import Shape, prime_factors, row_major_strides
from mgpu.layouts.tables import from_table

_DTYPES = ("int32", "float32", "int16", "float16", "bfloat16", "int8", "uint8", "uint16", "uint32")
_THREAD_BITS, _WARP_BITS = 7, 2
_MAX_VECTOR = 16
_COMFORTABLE_SLOTS = 256
_GROUP_SIZES = (32, 64, 16, 48, 96, 8, 24, 1, 5, 128, 160, 256, 512, 1024)
_LARGEST_SHUFFLE = 256


@st.composite
def shapes(draw: st.DrawFn, min_rank: int = 1, max_rank: int = 3, max_size: int = 4096) -> Shape:
    """Draws shapes of at most `max_size` elements whose sizes are a power of two times 1, 3 or 5."""
    shape: list[int] = []
    for _ in range(draw(st.integers(min_rank, max_rank))):
        room = max_size // math.prod(shape)
        sizes = sorted(odd << shift for odd in (1, 3, 5) for shift in range(room.bit_length()) if odd << shift <= room)
        shape.append(draw(st.sampled_from(sizes)))
    return tuple(reversed(shape))


def layouts(shape: Sequence[int], *, replicas: bool = True) -> st.SearchStrategy[FragmentedLayout]:
    """Draws register layouts that fit `shape`, tiled and strided, with any order of threads and any vector.

    With `replicas=False`, threads share elements only where the shape leaves no choice.
    """
    shape = tuple(shape)
    per_thread, rest = divmod(math.prod(shape), WARPGROUP_SIZE)
    tiled = tiled_layouts(shape, replicas=replicas)
    if rest:
        return tiled
    lengths = [n for n in range(1, _MAX_VECTOR + 1) if per_thread % n == 0]
    strided = st.sampled_from(lengths).map(lambda length: WGStridedFragLayout(shape, length))
    return st.integers(0, 4).flatmap(lambda kind: tiled if kind else strided)


def tiled_layouts(shape: Sequence[int], *, replicas: bool = True) -> st.SearchStrategy[TiledLayout]:
    """Draws `TiledLayout`s that fit `shape`."""
    shape = tuple(shape)
    size = math.prod(shape)
    if min(shape, default=1) < 1 or size // math.gcd(size, WARPGROUP_SIZE) > MAX_SLOTS:
        raise ValueError(f"No layout fits shape {shape}: it must have elements, and at most {MAX_SLOTS} a thread.")
    return _tiled_layouts(shape, replicas)


@st.composite
def _tiled_layouts(draw: st.DrawFn, shape: Shape, replicas: bool) -> TiledLayout:
    """Cuts one prime factor off a dimension at a time, so that each cut is a tile and a digit."""
    if not shape:
        return TiledLayout(Tiling(()), (Replicated(4),), (Replicated(32),), -1)
    vector_dim = len(shape) - 1 - draw(st.integers(0, len(shape) - 1))
    size = math.prod(shape)
    spare = size // math.gcd(size, WARPGROUP_SIZE)
    vector = draw(
        st.sampled_from([n for n in range(1, _MAX_VECTOR + 1) if math.gcd(shape[vector_dim], spare) % n == 0])
    )
    tile, tiles, halvings = list(shape), [shape], []
    cuts = [(dim, p) for dim, n in enumerate(shape) for p in prime_factors(n // (vector if dim == vector_dim else 1))]
    for dim, prime in draw(st.permutations(cuts)):
        tile[dim] //= prime
        tiles.append(tuple(tile))
        if prime == 2:
            halvings.append((len(tiles) - 2) * len(shape) + dim - (len(cuts) + 1) * len(shape))
    most = (_COMFORTABLE_SLOTS // min(spare, _COMFORTABLE_SLOTS)).bit_length() - 1 if replicas else 0
    used = min(len(halvings), _THREAD_BITS)
    used -= draw(st.integers(0, min(most, used))) if draw(st.booleans()) else 0
    chosen = draw(st.permutations(halvings))[:used]
    bits: Any = draw(st.permutations([*[Replicated(2)] * (_THREAD_BITS - used), *chosen]))
    spelt = TiledLayout(Tiling(tuple(tiles)), bits[:_WARP_BITS], bits[_WARP_BITS:], vector_dim - len(shape))
    return spelt.canonicalize()


@st.composite
def thread_groups(draw: st.DrawFn, block: int = WARPGROUP_SIZE) -> ThreadGroup:
    """Draws some of a block's threads: all of them, a range, some of its warps, or any at all."""
    kind = draw(st.sampled_from(["all", "range", "warps", "any"]))
    if kind == "range":
        count = draw(st.sampled_from([n for n in _GROUP_SIZES if n <= block]))
        start = draw(st.integers(0, block - count))
        start -= start % draw(st.sampled_from([32, 16, 1]))
        return ThreadGroup(range(start, start + count))
    if kind == "warps":
        warps = draw(st.sets(st.integers(0, (block - 1) // 32), min_size=1))
        return ThreadGroup(thread for thread in range(block) if thread // 32 in warps)
    return ThreadGroup(block if kind == "all" else draw(st.sets(st.integers(0, block - 1), min_size=1, max_size=24)))


@st.composite
def group_layouts(draw: st.DrawFn, shape: Sequence[int], threads: ThreadGroup, *, irregular: bool = True) -> Layout:
    """Draws layouts of `shape` over a group. Now and then one is `irregular`: a shuffled table, with gaps."""
    size = math.prod(shape)
    if irregular and size <= _LARGEST_SHUFFLE and not draw(st.integers(0, 4)) < 4:
        slots = ceil_div(size, len(threads))
        places = np.arange(slots * len(threads))
        np.random.default_rng(draw(st.integers(0, 1 << 16))).shuffle(places[slots:])
        return from_table(shape, np.where(places < size, places, -1).reshape(-1, slots), threads)
    # Cut as one run, the digits may lie across the dimensions' edges.
    sizes = shape if draw(st.integers(0, 3)) < 3 else (size,)
    factors = []
    for extent, stride in zip(sizes, row_major_strides(sizes), strict=True):
        for prime in draw(st.permutations(prime_factors(extent))):
            factors.append((prime, stride))
            stride *= prime
    factors = list(draw(st.permutations(factors)))
    digits = []
    for prime in draw(st.permutations(prime_factors(len(threads)))):
        found = next((factor for factor in factors if factor[0] == prime), None)
        is_spare = math.prod(n for n, _ in factors) <= _COMFORTABLE_SLOTS // 8 and draw(st.integers(0, 5)) == 5
        if found is None or is_spare:
            digits.append(Digit(prime, Axis.THREAD, 0))
        else:
            digits.append(Digit(prime, Axis.THREAD, factors.pop(factors.index(found))[1]))
    vector = draw(st.integers(0, 2))
    digits += [Digit(n, Axis.ELEMENT if i < vector else Axis.REGISTER, step) for i, (n, step) in enumerate(factors)]
    return Layout(tuple(shape), tuple(digits), threads=threads)


def dtypes(*, sub_byte: bool = False) -> st.SearchStrategy[np.dtype[Any]]:
    """Draws the integer and floating-point types of 8, 16 and 32 bits, and on request the 4-bit integers."""
    return st.sampled_from([np.dtype(name) for name in (*_DTYPES, *(("int4", "uint4") if sub_byte else ()))])


def arrays(shape: Sequence[int], dtype: Any) -> st.SearchStrategy[np.ndarray[Any, Any]]:
    """Draws a seed and returns an array from it: integers over their whole range, and normal floats."""

    def generate(seed: int) -> np.ndarray[Any, Any]:
        generator = np.random.default_rng(seed)
        if types.is_signed(dtype) is None:
            return generator.standard_normal(tuple(shape)).astype(dtype)
        bits = 1 if np.dtype(dtype) == np.bool_ else ml_dtypes.iinfo(dtype).bits
        return generator.integers(0, 1 << bits, tuple(shape), np.uint64).astype(dtype)

    return st.integers(0, 1 << 16).map(generate)
