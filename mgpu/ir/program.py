"""A traced kernel: its MLIR and everything a launch needs to know. `lang` makes one; `runtime` calls it."""

import collections
import contextlib
import dataclasses
import linecache
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from mgpu.ir.bindings import Module, Operation, Value, ir
from mgpu.ir.locations import SourceLine, explicit_locations
from mgpu.ir.targets import Target, tracing_for

Dim3 = tuple[int, int, int]
TENSOR_MAP_BYTES = 128
# "full" and "empty" are the two barriers of each slot of a ring.
AllocationUse = Literal["array", "barriers", "full", "empty"]

# For the fields that `printing.py` leaves out of a kernel's text. No pass reads them.
_NOT_PRINTED = {"printed": False}

MAX_TENSOR_RANK = 5
# In the order of the driver's CUtensorMapDataType.
TENSOR_TYPES = (
    *("uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64", "bfloat16"),
    *("float32_ftz", "tfloat32", "tfloat32_ftz", "16u4_align8b", "16u4_align16b", "16u6_align16b"),
)


@dataclasses.dataclass(frozen=True)
class Im2col:
    """The extra fields of an im2col tensor map. Corners list the spatial dimensions, fastest first."""

    lower_corner: tuple[int, ...]
    upper_corner: tuple[int, ...]
    channels: int
    pixels: int


@dataclasses.dataclass(frozen=True)
class TensorMapSpec:
    """A TMA descriptor, less the address that only a launch knows. Dimensions are listed fastest first."""

    buffer: int  # Position among the kernel's pointer parameters.
    byte_offset: int
    data_type: str  # A CUtensorMapDataType in lower case, such as "uint8" or "bfloat16".
    dims: tuple[int, ...]
    byte_strides: tuple[int, ...]  # One for each dimension but the first.
    box: tuple[int, ...]  # Empty for im2col.
    element_strides: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128.
    l2_promotion_bytes: int = 128  # 0, 64, 128 or 256.
    im2col: Im2col | None = None


@dataclasses.dataclass(frozen=True)
class Workspace:
    """Global memory that lives for one launch. `consume`, if given, gets its contents on the host afterwards."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    zeroed: bool = True
    consume: Callable[[np.ndarray[Any, Any]], None] | None = dataclasses.field(default=None, metadata=_NOT_PRINTED)
    name: str = ""  # Its place in the scratch.
    is_profile: bool = False  # It is the profiler's log, which is the last workspace.


@dataclasses.dataclass(frozen=True)
class Allocation:
    """A piece of a block's shared memory, in bytes, or of its tensor memory, in columns."""

    label: str
    start: int
    size: int
    # For the simulator's messages: the entry of the scratch that it belongs to, and its place among that one's arrays.
    owner: str = ""
    part: str = ""
    use: AllocationUse = "array"
    shape: tuple[int, ...] = ()
    element_bits: int = 8


@dataclasses.dataclass(frozen=True)
class Remark:
    """Something that a pass decided about one source line."""

    text: str
    line: SourceLine | None = None


@dataclasses.dataclass(frozen=True)
class Inference:
    """What the passes decided for a kernel with tile-level ops. `mlir` is the module just before lowering."""

    scratch_bytes: int = 0  # The shared memory through which each warpgroup moves tiles between warps.
    remarks: tuple[Remark, ...] = ()
    mlir: str = dataclasses.field(default="", metadata=_NOT_PRINTED)

    @property
    def explanation(self) -> str:
        """The remarks, under the source line that each is about."""
        by_line: dict[SourceLine | None, dict[str, None]] = collections.defaultdict(dict)
        for remark in self.remarks:
            by_line[remark.line][remark.text] = None
        lines = []
        for line, texts in by_line.items():
            lines.append(f"{line}: {linecache.getline(*line).strip()}" if line else "(no source line)")
            lines += [f"    {text}" for text in texts]
        if self.scratch_bytes:
            lines.append(
                f"Each warpgroup uses {self.scratch_bytes} bytes of shared memory to move tiles between warps."
            )
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """What the author of a `mgpu.tile.kernel` has decided, by its keywords. The schedule pass decides the rest."""

    warpgroups: int | None = None
    unit: str | None = None
    loads: str | None = None
    stores: str | None = None
    stages: int | None = None
    specialize: bool | None = None
    overlap: bool | None = None
    persistent: bool | None = None
    raster: int | None = None
    multicast: str | None = None  # A dimension of the grid, or "" for none.
    prefetch: bool | None = None
    occupancy: int | None = None


@dataclasses.dataclass(frozen=True)
class BatchAxis:
    """One `jax.vmap` around a kernel, and how far each buffer moves for a step along it: by 0 if it is shared."""

    size: int
    byte_strides: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Batch:
    """How one launch runs a kernel on many elements. Tensor maps are named by their position."""

    axes: tuple[BatchAxis, ...]  # Outermost first.
    copied_maps: tuple[int, ...] = ()  # Those that each block copies into a table, which is one more buffer.

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(axis.size for axis in self.axes)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """One kernel, traced for one target.

    `module` holds one `func.func`, named `entry`. Its parameters are a memref for each input, in-out, output
    and workspace, in that order, then an `!llvm.ptr` for each tensor map, which is passed by value.

    A pass takes a program, changes its module in place, and returns the program that describes the result.
    """

    module: Module = dataclasses.field(metadata=_NOT_PRINTED)
    entry: str
    target: Target
    grid: Dim3
    block: Dim3
    cluster: Dim3
    smem_bytes: int
    workspaces: tuple[Workspace, ...] = ()
    tensor_maps: tuple[TensorMapSpec, ...] = ()
    # Registers for each thread at launch, when the body reallocates them.
    launch_registers: int | None = None
    # How many blocks the registers must leave room for on a multiprocessor. Otherwise ptxas aims at the most.
    occupancy: int | None = None
    has_tile_ops: bool = False
    # Until the schedule pass, a `mgpu.tile.kernel` says what a block computes, and not which of its threads do.
    schedule: Schedule | None = None
    # After that pass, how many of the block's warpgroups hold tiles. They come first.
    consumers: int | None = None
    inference: Inference | None = None
    uses_pdl: bool = False
    # JAX's Mosaic GPU built the module, as it does for a Pallas kernel.
    is_from_mosaic: bool = False
    batch: Batch | None = None
    # It has a GridBarrier. Under `jax.vmap`, that spans the blocks of one element.
    is_cooperative: bool = False
    waits_on_semaphore: bool = False
    # What `explain` should say of the kernel, besides its layouts.
    notes: tuple[str, ...] = ()
    # The user's name for it, which `entry` is made from.
    name: str = ""
    defined_at: SourceLine = SourceLine("<kernel>", 0)  # noqa: RUF009 (it is a tuple)
    shared_map: tuple[Allocation, ...] = ()
    tensor_memory_map: tuple[Allocation, ...] = ()
    named_barriers: tuple[Allocation, ...] = ()
    # The positions, among the parameters, of the outputs that it need not write whole.
    partial_outputs: frozenset[int] = frozenset()
    # Whether it updates elements narrower than 32 bits through the word that holds them.
    updates_whole_words: bool = False
    # Each pass's name and the text that it was given, if the kernel is to be dumped.
    pass_inputs: tuple[tuple[str, str], ...] = dataclasses.field(default=(), metadata=_NOT_PRINTED)

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Lets a pass build ops for the kernel. They get the kernel's own source line, unless it enters another."""
        with self.module.context, tracing_for(self.target), explicit_locations(), self.function.location:
            yield

    @property
    def function(self) -> Operation:
        """The kernel's `func.func`."""
        return ir.SymbolTable(self.module.operation)[self.entry].operation

    @property
    def tensor_map_parameters(self) -> list[Value]:
        """The function's parameter for each tensor map."""
        parameters = list(self.function.regions[0].blocks[0].arguments)
        return parameters[len(parameters) - len(self.tensor_maps) :]

    @property
    def launch_grid(self) -> Dim3:
        """The grid that is launched. In a batch, `grid` is that of one element."""
        if self.batch is None:
            return self.grid
        clusters = self.batch.size * math.prod(self.grid) // math.prod(self.cluster)
        return clusters * self.cluster[0], self.cluster[1], self.cluster[2]
