"""The `lane` dialect: barriers, waits, fences, copies and products, as ops that passes can find and change.

Each op is what one thread runs. `compiler/translate/instruction_ops.py` spells them as PTX. To MLIR they are
unregistered ops, so they print in its generic form:

    "lane.mbarrier_wait"(%barrier, %parity) {orders = "all", scope = "block"} : (!llvm.ptr<3>, i32) -> ()

A row of the table gives an op's name, its operands as `name:kind` (`name?` is optional, and `name*` a list), and each
attribute's type or possible values. An `address` is a pointer that the op certainly reads or writes through, and a
`pointer` is one that it may not. The memory space is in the pointer's type. One more i1 operand at the end is a
predicate: the op runs only in the threads where it holds.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mgpu.ir import types
from mgpu.ir.attributes import from_attribute, to_attribute
from mgpu.ir.bindings import Operation, Type, Value, ir, llvm

CANCEL_REPLY_BYTES = 16

_SEGMENTS = "operand_segment_sizes"


def _is_pointer(ty: Type) -> bool:
    """Users' code may hold an address as an integer."""
    return isinstance(ty, (llvm.PointerType, ir.IntegerType))


def _is_integer(bits: int, ty: Type) -> bool:
    return ty == types.integer(bits)


_KINDS: dict[str, Callable[[Type], bool]] = {
    **dict.fromkeys(("address", "pointer", "map"), _is_pointer),
    **{f"i{bits}": functools.partial(_is_integer, bits) for bits in (1, 16, 32, 64)},
    "register": lambda ty: not isinstance(ty, ir.MemRefType),
    "ref": lambda ty: isinstance(ty, ir.MemRefType),
    "any": lambda ty: True,
}


class Operand(NamedTuple):
    """One entry of an op's operands."""

    name: str
    kind: str
    is_optional: bool
    is_list: bool


INSTRUCTIONS: dict[str, "Instruction"] = {}


class Instruction:
    """One op of the dialect. Calling it builds the op, and returns its results.

    A `pure` op touches no memory and waits for nothing, so it may be moved, merged or dropped. An attribute whose
    possible values include None may be left out.
    """

    def __init__(self, name: str, operands: str = "", /, *, pure: bool = False, **attributes: object) -> None:
        self.name, self.pure = f"lane.{name}", pure
        self.attributes = {key: x if isinstance(x, tuple) else (x,) for key, x in attributes.items()}
        entries = (entry.split(":") for entry in operands.split())
        self.operands = [Operand(key.rstrip("?*"), kind, key[-1] == "?", key[-1] == "*") for key, kind in entries]
        self._has_segments = any(operand.is_optional or operand.is_list for operand in self.operands)
        INSTRUCTIONS[self.name] = self

    def __call__(
        self,
        *operands: Value | Iterable[Value] | None,
        results: Sequence[Type] = (),
        predicate: Value | None = None,
        **named: object,
    ) -> list[Value]:
        """Operands come by position or by name, and attributes by name."""
        return list(self._create(operands, results, predicate, named).results)

    def build(self) -> Operation:
        """Builds the op with no operands or attributes, and returns the op itself."""
        return self._create((), (), None, {})

    def _create(
        self, operands: Sequence[object], results: Sequence[Type], predicate: Value | None, named: dict[str, object]
    ) -> Operation:
        values: list[Value] = []
        sizes = []
        for declared, given in itertools.zip_longest(self.operands, operands):
            group: Any = named.pop(declared.name, given)
            group = [] if group is None else list(group) if declared.is_list else [group]
            values += group
            sizes.append(len(group))
        attributes = {name: to_attribute(value) for name, value in named.items() if value is not None}
        if self._has_segments:
            attributes[_SEGMENTS] = ir.DenseI32ArrayAttr.get(sizes)
        if predicate is not None:
            values.append(predicate)
        op: Operation = ir.Operation.create(self.name, list(results), values, attributes).operation
        return op

    def _sizes(self, op: Operation) -> list[int]:
        return list(op.attributes[_SEGMENTS]) if self._has_segments else [1] * len(self.operands)

    def split(self, op: Operation, values: Iterable[object] | None = None) -> dict[str, Any]:
        """Returns an op's operands and `predicate` by name, or else `values`, which has an entry for each operand."""
        remaining, named = iter(op.operands if values is None else values), dict[str, Any]()
        for declared, size in zip(self.operands, self._sizes(op), strict=True):
            group = list(itertools.islice(remaining, size))
            named[declared.name] = group if declared.is_list else group[0] if group else None
        return named | {"predicate": next(remaining, None)}

    def read(self, op: Operation) -> dict[str, Any]:
        """Returns an op's attributes by name."""
        present = op.attributes
        return {name: from_attribute(present[name]) if name in present else None for name in self.attributes}

    def verify(self, op: Operation) -> None:
        """Raises ValueError if the op is malformed."""
        for name, value in self.read(op).items():
            choices = self.attributes[name]
            if not any(isinstance(value, x) if isinstance(x, type) else value == x for x in choices):
                listed = " or ".join(getattr(x, "__name__", repr(x)) for x in choices)
                raise ValueError(f"The attribute `{name}` of {self.name} must be {listed}, and is {value!r}.")
        sizes = [] if self._has_segments and _SEGMENTS not in op.attributes else self._sizes(op)
        counted = len(sizes) == len(self.operands) and len(op.operands) - sum(sizes) in (0, 1)
        if not counted or not all(x.is_list or 1 - x.is_optional <= n <= 1 for x, n in zip(self.operands, sizes)):  # noqa: B905
            raise ValueError(f"{self.name} takes the operands {[x.name for x in self.operands]}, and a predicate.")
        named = self.split(op)
        for name, kind, _, is_list in [*self.operands, Operand("predicate", "i1", True, False)]:
            for value in named[name] if is_list else [named[name]]:
                if value is not None and not _KINDS[kind](value.type):
                    raise ValueError(f"The operand `{name}` of {self.name} must be of kind {kind}, not {value.type}.")


_op = Instruction
_FLAG = (bool, None)
_BLOCKS = (1, 2)  # How many blocks' tensor cores act together.
_UNITS = ("cp.async", "tma", "wgmma")
_TYPES: dict[str, Any] = {"a_type": Type, "b_type": Type, "accumulator_type": Type}  # Integers are si8 or ui8.

# Barriers of threads. A warpgroup's has its hardware barrier's number, and its count of threads.
BARRIER = _op("barrier", "number?:i32 threads?:i32", scope=("warp", "warpgroup", "block"))
VOTE = _op("vote", "condition:i1 number?:i32 threads?:i32", scope=("warp", "warpgroup", "block"))
LANES_BARRIER = _op("lanes_barrier", "mask:i32")
NAMED_BARRIER = _op("named_barrier", "number:i32", threads=int, waits=bool)
CLUSTER_ARRIVE = _op("cluster_arrive", relaxed=_FLAG, aligned=_FLAG)
CLUSTER_WAIT = _op("cluster_wait", aligned=_FLAG)

# Barriers in shared memory. `orders` says which memory a wait acquires from the rest of the cluster.
MBARRIER_INIT = _op("mbarrier_init", "barrier:address", count=int)
MBARRIER_ARRIVE = _op(
    "mbarrier_arrive", "barrier:address expected_bytes?:i32", count=int, can_complete=bool, relaxed=_FLAG
)
MBARRIER_COMPLETE_TX = _op("mbarrier_complete_tx", "barrier:address bytes:i32")
MBARRIER_WAIT = _op("mbarrier_wait", "barrier:address parity:i32", scope=("block", "cluster"), orders=("all", "shared"))
MBARRIER_TEST = _op("mbarrier_test", "barrier:address parity:i32", scope=("block", "cluster"), orders=("all", "shared"))

# Counters in global memory, on which blocks wait for each other. Loads and swaps acquire.
COUNTER_LOAD = _op("counter_load", "counter:address", scope=("gpu", "sys"))
COUNTER_ADD = _op("counter_add", "counter:address amount:i32", scope=("gpu", "sys"), relaxed=_FLAG)
COUNTER_SWAP = _op("counter_swap", "counter:address expected:i32 new:i32", scope=("gpu", "sys"))

# Fences.
RELEASE_FENCE = _op("release_fence", scope=("cluster", "gpu", "sys"), orders=("all", "shared", "mbarrier_init"))
PROXY_FENCE = _op("proxy_fence", space=("global", "shared::cta", "shared::cluster"))
WGMMA_FENCE = _op("wgmma_fence")
TCGEN05_FENCE = _op("tcgen05_fence", side=("before", "after"))

# The ends of asynchronous work.
COMMIT_GROUP = _op("commit_group", unit=_UNITS)
WAIT_GROUP = _op("wait_group", unit=_UNITS, pending=int, read_only=_FLAG)
CP_ASYNC_ARRIVE = _op("cp_async_arrive", "barrier:address")
TCGEN05_COMMIT = _op("tcgen05_commit", "barrier:address multicast?:i16", blocks=_BLOCKS)
TMEM_WAIT = _op("tmem_wait", access=("load", "store"))

# Copies. A TMA copy moves a box of a tensor map, and a bulk copy a run of bytes.
TMA_LOAD = _op(
    "tma_load",
    "destination:address map:map coordinates*:i32 barrier:address multicast?:i16 filter_offsets*:i16",
    mode=("tile", "im2col", "rows"),
    blocks=_BLOCKS,
)
TMA_STORE = _op(
    "tma_store",
    "source:address map:map coordinates*:i32",
    mode=("tile", "rows"),
    reduction=(None, "add", "min", "max", "inc", "dec", "and", "or", "xor"),
)
TMA_PREFETCH = _op("tma_prefetch", "map:map coordinates*:i32", mode="tile")
BULK_LOAD = _op("bulk_load", "destination:address source:address barrier:address multicast?:i16", bytes=int)
BULK_STORE = _op("bulk_store", "source:address destination:address", bytes=int)
PREFETCH = _op("prefetch", "source:pointer")
BULK_PREFETCH = _op("bulk_prefetch", "source:pointer", bytes=int)
CP_ASYNC = _op("cp_async", "destination:address source:pointer source_bytes?:i32", bytes=(4, 8, 16))
# `shape` is lanes by bits. `copies` is how many warps get each row.
TCGEN05_COPY = _op("tcgen05_copy", "destination:i32 descriptor:i64", shape=tuple, copies=(1, 2, 4), blocks=_BLOCKS)

# Tensor maps. A copy has another base address, and each thread that uses it must acquire it.
PREFETCH_MAP = _op("prefetch_map", "map:map")
COPY_MAP = _op("copy_map", "destination:pointer map:map base:pointer")
ACQUIRE_MAP = _op("acquire_map", "map:map")

# Products, of `shape` (m, n, k). wgmma takes a descriptor's low half, since the rest is static.
MMA = _op("mma", "a*:register b*:register accumulator*:register", pure=True, shape=tuple, **_TYPES)
WGMMA = _op(
    "wgmma",
    "accumulator*:register accumulate:i1 b_descriptor:i32 a_descriptor?:i32 a*:register",
    shape=tuple,
    **_TYPES,
    a_swizzle=(int, None),
    a_stride=(int, None),
    a_transposed=_FLAG,
    b_swizzle=int,
    b_stride=int,
    b_transposed=bool,
)
# Its shape and its types' details are in the `instruction` descriptor. `a` is in tensor memory or has a descriptor.
TCGEN05_MMA = _op(
    "tcgen05_mma",
    "accumulator:i32 a?:i32 a_descriptor?:i64 b_descriptor:i64 metadata?:i32 instruction:i32 scales*:i32 accumulate:i1",
    kind=("f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4"),
    scale_block=(None, 16, 32),
    blocks=_BLOCKS,
)

# Tensor memory. A load that has a `reduction` returns each row's extreme last.
TMEM_ALLOC = _op("tmem_alloc", "result:address", columns=int, blocks=_BLOCKS)
TMEM_DEALLOC = _op("tmem_dealloc", "start:i32", columns=int, blocks=_BLOCKS)
TMEM_RELINQUISH = _op("tmem_relinquish", blocks=_BLOCKS)
TMEM_LOAD = _op(
    "tmem_load",
    "start:i32",
    shape=tuple,
    repeats=int,
    packs=bool,
    reduction=(None, "min", "max", "absmin", "absmax"),
    reduced_type=(Type, None),
)
TMEM_STORE = _op("tmem_store", "start:i32 words*:register", shape=tuple, repeats=int, packs=bool)

# Other blocks and other kernels.
MAP_TO_BLOCK = _op("map_to_block", "pointer:pointer rank:i32", pure=True)
TRY_CANCEL = _op("try_cancel", "reply:address barrier:address", multicast=bool)
QUERY_CANCEL = _op("query_cancel", "reply:address")
AWAIT_PREVIOUS_KERNEL = _op("await_previous_kernel")
LAUNCH_DEPENDENTS = _op("launch_dependents")

# Returns its operand, and tells ptxas that it is the same throughout a warp.
WARP_UNIFORM = _op("warp_uniform", "value:i32")
# For the simulator alone, which reports `message` with `value` in its `{}`.
CHECK = _op("check", "holds:i1 value:i64", message=str)
# The same, unless the threads of each group give equal values. LLVM may copy the op, so `site` identifies it.
CHECK_SAME = _op("check_same", "value:i64 group:i32", site=int, message=str)

# The parts of a kernel, which emit no code. The first lists the values that were built once for the whole body, and
# the second the steps that follow it. See `KernelTrace`.
END_OF_ENTRY = _op("end_of_entry", "values*:any", pure=True, names=(tuple, None), constants=(dict, None))
START_OF_EXIT = _op("start_of_exit", pure=True, steps=(tuple, None))
# One element of a batch, which counts as an array of its own.
BATCH_ELEMENT = _op("batch_element", "first:ref byte_offset:i64", pure=True)

# The profiler's events. The profile pass replaces them.
START_PROFILE = _op("start_profile", "log:ref", pure=True, by_warp=bool, block=(int, None), folder=str)
END_PROFILE = _op("end_profile", pure=True)
MARK = _op("mark", "barrier?:any", pure=True, kind=("region", "wait", "signal"), name=str, is_end=bool)


def signed_type(ty: Type, is_signed: bool | None) -> Type:
    """Returns an element type as the ops' attributes have it: an integer with its sign."""
    if types.is_float(ty):
        return ty
    return ir.IntegerType.get_signed(ty.width) if is_signed else ir.IntegerType.get_unsigned(ty.width)


def ops_in(root: Operation) -> list[Operation]:
    """Returns the ops inside `root`, of every dialect, in program order."""
    found: list[Operation] = []
    advance = ir.WalkResult.ADVANCE

    def visit(op: Operation) -> object:
        found.append(op)
        return advance

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found[1:]
