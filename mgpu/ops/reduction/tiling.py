"""How the threads and blocks of a reduction share an array of shape (outer, n, inner), whose middle axis goes."""

import dataclasses
import math

import mgpu
from mgpu.layouts import Axis, Digit, Layout

Triple = tuple[int, int, int]

_VECTOR_BITS = 128
_SECTOR_VECTORS, _LINE_VECTORS = 2, 8
_MOST_SPLITS = 4096  # What one block joins in one step.
_CACHED_BYTES = 8 << 20
_FULL_BLOCKS = 8  # Of 256 threads, on one multiprocessor.
# This and the next two are powers of two.
_THREADS = 256
# The vectors that each thread loads before it uses the first.
_DEPTH = 4
# The threads that lie side by side along `inner`.
_WIDTH = 32
# Too few blocks for this many on each multiprocessor share out the axis, and a second launch joins their results.
_BLOCKS = 32
# Blocks that take rows end cheaply, so more of them can even out the last wave.
_ROW_BLOCKS = 96
# The fewest tiles that are worth a block of their own, once every multiprocessor is busy.
_LEAST_STEPS = 4


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block's tile, the number of tiles along each axis, and the number of blocks that share the middle one."""

    layout: Layout
    counts: Triple
    splits: int


def choose_tiling(shape: Triple, element_bits: int, multiprocessors: int) -> Tiling:
    """Deals out threads and then loads: along rows first, but no more threads to a result than keep them all busy."""
    minor = 2 if shape[2] > 1 else 1
    is_one_run = math.prod(shape[:minor]) == 1
    longest = _VECTOR_BITS // element_bits
    vector = min(longest, mgpu.next_power_of_two(shape[minor])) if is_one_run else math.gcd(shape[minor] or 1, longest)
    vectors = [vector if dim == minor else 1 for dim in range(3)]
    outer, n, inner = (mgpu.next_power_of_two(size) // length for size, length in zip(shape, vectors, strict=True))
    depth = _DEPTH * min(4, longest // vector)

    across = min(inner, _WIDTH, _THREADS)
    # Narrower tiles make more blocks for fewer partial results. Less than a line is efficient only from the L2 cache.
    narrowest = _SECTOR_VECTORS if math.prod(shape) * element_bits < 8 * _CACHED_BYTES else _LINE_VECTORS
    room, is_aligned = multiprocessors * _FULL_BLOCKS, shape[2] % (narrowest * longest) == 0
    while is_aligned and across * vector > narrowest * longest and outer * inner // across < room:
        across //= 2
    along = min(_THREADS // across, n, max(n // depth, mgpu.WARP_SIZE // across, 1))
    across = min(inner, _THREADS // along)
    threads = (min(outer, _THREADS // (along * across)), along, across)
    loads = [1, 1, 1]
    for dim, size in ((1, n), (2, inner), (0, outer)):
        loads[dim] = min(size // threads[dim], depth // math.prod(loads))

    tile = tuple(math.prod(sizes) for sizes in zip(vectors, threads, loads, strict=True))
    digits, stride = [], 1
    for dim in (2, 1, 0):
        for axis, sizes in ((Axis.ELEMENT, vectors), (Axis.THREAD, threads), (Axis.REGISTER, loads)):
            digits.append(Digit(sizes[dim], axis, stride))
            stride *= sizes[dim]
    down, steps, side = map(mgpu.ceil_div, shape, tile)
    blocks = _BLOCKS if minor == 2 else _ROW_BLOCKS
    worthwhile = max(steps // _LEAST_STEPS, min(steps, room // 2 // (down * side)))
    splits = min(multiprocessors * blocks // (down * side), worthwhile, _MOST_SPLITS)
    splits = max(1, splits) if steps > _LEAST_STEPS else 1
    return Tiling(
        Layout(tile, tuple(digits), threads=mgpu.ThreadGroup(math.prod(threads))), (down, steps, side), splits
    )
