"""All that the schedule pass decides for a body, before it builds anything."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn, TypeVar

from mgpu.dialect import tile_ops, tiles
from mgpu.dialect.block_ops import DOT, REPACK, Access, Repacking
from mgpu.dialect.schedule import loads, warpgroups
from mgpu.dialect.schedule.arrays import ordered_accesses
from mgpu.dialect.schedule.block_order import choose_block_order, is_shared_along
from mgpu.dialect.schedule.body import Body, ancestors, block_of, statement_in
from mgpu.dialect.schedule.intervals import Intervals
from mgpu.dialect.schedule.loads import Slot
from mgpu.dialect.schedule.prefetch import choose_prefetches
from mgpu.dialect.schedule.sharing import REDUCTION
from mgpu.dialect.schedule.units import Buffer, DotShape, Split
from mgpu.dialect.tiles import Use
from mgpu.ir import errors, types
from mgpu.ir.attributes import read
from mgpu.ir.bindings import Block, Operation, Value
from mgpu.ir.program import Schedule
from mgpu.lang.core.scalars import defining_op
from mgpu.lang.core.typed import dtype_of
from mgpu.lang.memory.addresses import SHARED_ALIGNMENT_BYTES
from mgpu.lang.memory.scratch import shared_memory_limit
from mgpu.lang.tensor_cores.gemm.choice import Unit
from mgpu.layouts.arithmetic import round_up
from mgpu.layouts.tensor_memory import TMEM_MAX_COLS

T = TypeVar("T")

_MOST_STAGES = 4
# A loop with more loads and operands of one type than this was unrolled by its author. They share buffers.
_MOST_ALIKE_IN_A_LOOP = 4
# A store goes out in pieces of about this size, through two buffers in turn.
_STORE_PIECE_BYTES, STORE_BUFFERS = 8192, 2


@dataclasses.dataclass(eq=False)
class Ring:
    """A ring, and the slots that go through it in turn. `multicast` has an entry for each buffer."""

    slots: list[Slot]
    buffers: tuple[Buffer, ...]
    multicast: tuple[bool, ...]
    is_repeated: bool
    stages: int = 1


class SharedOperand(NamedTuple):
    """Where a computed operand goes. It is private if each warpgroup reads only the part that it wrote."""

    buffer: Buffer
    split: Split
    is_private: bool
    number: int = 0


class Product(NamedTuple):
    """One warpgroup's part of a dot. With tcgen05, `accumulator` numbers its place in tensor memory."""

    op: Operation
    shape: DotShape
    split: Split
    unit: Unit
    a_in_registers: bool
    accumulator: int | None = None


class OutOfSharedMemory(ValueError):
    """Not even one stage fits."""


def _colours(items: Mapping[T, tuple[Hashable, int, int]]) -> dict[T, int]:
    """Numbers items so that those with one number have the same key, and spans that do not meet."""
    last_ends: dict[Hashable, dict[int, int]] = collections.defaultdict(dict)
    found: dict[T, int] = {}
    count = 0
    for item, (key, first, last) in sorted(items.items(), key=lambda entry: entry[1][1]):
        found[item] = next((number for number, end in last_ends[key].items() if end < first), count)
        count = max(count, found[item] + 1)
        last_ends[key][found[item]] = last
    return found


def buffer_for(tile: Value, splits: Iterable[Split], parts: int) -> Buffer:
    """Returns the buffer for a tile that is read or written with these splits."""
    return Buffer.of(tuple(tile.type.shape), dtype_of(tile.type.element_type), parts if 1 in splits else 1)


class Plan:
    """The decisions. With `only_operands`, no load goes through shared memory unless a product takes it."""

    def __init__(self, body: Body, options: Schedule, only_operands: bool = False) -> None:
        self.body, self.options, self.target = body, options, body.program.target
        self.intervals = Intervals.of_grid(body.program.grid)
        self.why_direct = loads.why_not_staged(body, options, only_operands)
        staged = {op.result for op, why in self.why_direct.items() if not why}
        wants_producer = self._wants_producer() and bool(staged)
        self.sharing = warpgroups.choose_sharing(body, options, staged, wants_producer)
        self.consumers = self.sharing.warpgroups
        self.staged = {x: buffer_for(x, self._wanted_splits(x), self.consumers) for x in staged}
        self.slots = loads.choose_slots(body, options, self.staged, wants_producer)
        self.produced = [op for op, slot in self.slots.items() if slot.issuer == "producer"]
        if options.specialize and not self.produced:
            raise ValueError("A producer needs a TMA load whose address it can compute. Leave out `specialize`.")
        self.producer_registers, self.registers = warpgroups.register_limits(
            self.target, self.consumers, bool(self.produced)
        )
        self.prefetched = [] if options.prefetch is False else choose_prefetches(body, self.why_direct)
        self.occupancy = warpgroups.choose_occupancy(
            self.sharing, options, staged, bool(self.prefetched), bool(self.produced)
        )
        self.order = choose_block_order(body, options, self.produced, self.consumers)
        self.products = self._choose_products()
        self.operands = self._place_operands()
        self.exchanges = self._find_exchanges()
        self.rings = self._make_rings()
        self.ordered = ordered_accesses(body)
        self.why_stored_directly = {op: self._why_stored_directly(op) for op in body.stores if Access.of(op).shape}
        self._choose_stages()

    def _wants_producer(self) -> bool:
        if self.body.lane_level is not None and self.options.specialize:
            with errors.errors_at(self.body.lane_level):
                raise ValueError("Lane-level code is written for a block of one warpgroup. Leave out `specialize`.")
        # Without setmaxnreg, a producer would take as many registers as a consumer.
        pays = "setmaxnreg" in self.target.features and bool(self.body.dots) and self.body.lane_level is None
        return pays if self.options.specialize is None else self.options.specialize

    def _wanted_splits(self, tile: Value) -> list[Split]:
        return [self.sharing.of_use.get(use) for use in self.body.uses[tile]]

    # Products

    def _choose_products(self) -> dict[Operation, Product]:
        products = {op: self._product(op, self.options.unit) for op in self.body.dots}
        in_tensor_memory = {op: x for op, x in products.items() if x.unit == "tcgen05"}
        # A product that adds to another's result does so in place.
        chains: dict[Operation, Operation] = {}
        for op, product in in_tensor_memory.items():
            earlier = defining_op(op.operands[2]) if len(op.operands) > 2 else None
            is_near = earlier is not None and earlier in chains and earlier.block == op.block
            chains[op] = chains[earlier] if earlier and is_near and self.can_chain(products[earlier], product) else op
        spans = {first: (products[first].shape[:2], products[first].shape.accumulator) for first in chains.values()}
        lasts = {first: op for op, first in chains.items()}
        numbers = _colours({x: (key, *self._life([x, lasts[x]])) for x, key in spans.items()})
        columns = {numbers[x]: round_up(math.prod(products[x].shape[:2]) // 128, 8) for x in numbers}
        if sum(columns.values()) * self.consumers <= TMEM_MAX_COLS:
            products |= {op: x._replace(accumulator=numbers[chains[op]]) for op, x in in_tensor_memory.items()}
        else:
            products |= {op: self._product(op, "mma.sync") for op in in_tensor_memory}
        for op in (op for op, x in products.items() if self.options.unit not in (None, x.unit)):
            m, n, k = products[op].shape[:3]
            with errors.errors_at(op):
                raise ValueError(
                    f"{self.options.unit} cannot take a warpgroup's part of this product on {self.target.name}: "
                    f"{m} by {n} by {k} of {products[op].shape.dtypes[0]}. Leave out `unit`."
                )
        return products

    def _product(self, op: Operation, asked: str | None) -> Product:
        split, operands = self.sharing.of_value[op.result], list(op.operands)[:2]
        shape = DotShape.of(op).part(split, self.consumers)
        unit = shape.unit(self.target, asked, tuple(self._operand_buffer(x).swizzle for x in operands))
        a, wanted = operands[0], self.sharing.of_use[Use(op, 0)]
        is_at_hand = a not in self.staged and self.sharing.of_value.get(a, wanted) == wanted
        takes_registers = unit in ("wgmma", "mma.sync") and not read(op, "transpose_a")
        return Product(op, shape, split, unit, is_at_hand and takes_registers)

    def can_chain(self, earlier: Product, later: Product) -> bool:
        """Returns whether a product can add to another's result before that is finished."""
        return len({(x.unit, x.split, x.shape.dtypes) for x in (earlier, later)}) == 1

    def is_shared_use(self, use: Use) -> bool:
        """Returns whether a product reads an operand from shared memory."""
        return use.op.name == DOT.name and (
            use.position == 1 or not (use.position or self.products[use.op].a_in_registers)
        )

    def _operand_buffer(self, tile: Value) -> Buffer:
        splits = [*self._wanted_splits(tile), self.sharing.of_value.get(tile)]
        return self.staged.get(tile) or buffer_for(tile, splits, self.consumers)

    def _place_operands(self) -> dict[Value, SharedOperand]:
        uses = [use for op in self.body.dots for use in (Use(op, 0), Use(op, 1)) if self.is_shared_use(use)]
        found, spans = {}, {}
        for tile in dict.fromkeys(use.value for use in uses if use.value not in self.staged):
            split = self.sharing.of_value.get(tile, self.sharing.row_split(tile.type.shape))
            reads = [use for use in self.body.uses[tile] if self.is_shared_use(use)]
            read_as, spans[tile] = (
                {self.sharing.of_use[x] for x in reads},
                self._span(block_of(tile), (x.op for x in reads)),
            )
            found[tile] = SharedOperand(self._operand_buffer(tile), split, split is not None and read_as == {split})
        numbers = _colours({tile: (place, *spans[tile]) for tile, place in found.items()})
        return {tile: place._replace(number=numbers[tile]) for tile, place in found.items()}

    # Shared memory

    @functools.cached_property
    def _crowded(self) -> set[Block]:
        operands = {x for op in self.body.dots for x in list(op.operands)[:2]}
        counts = collections.Counter((block_of(x), x.type) for x in {*self.staged, *operands})
        return {block for (block, _), count in counts.items() if count > _MOST_ALIKE_IN_A_LOOP}

    def is_crowded(self, block: Block) -> bool:
        """Returns whether the tiles of one block may take turns in a buffer."""
        return block in self._crowded

    def _span(self, block: Block, ops: Iterable[Operation]) -> tuple[int, int]:
        """Returns the positions between which some ops of a block need a buffer. In a loop, that is for all of it."""
        body, owner = self.body, block.owner.operation
        is_loop = owner.name == "scf.for" and not self.is_crowded(block)
        own = [owner] if is_loop else [statement_in(block, op) for op in ops]
        return min(map(body.position.__getitem__, own)), max(map(body.end, own))

    def _life(self, ops: Sequence[Operation]) -> tuple[int, int]:
        """Returns the span from some ops of one block to the last use of their results."""
        return self._span(ops[0].block, [*ops, *(use.op for op in ops for use in self.body.uses[op.result])])

    def exchange_buffer(self, shape: Sequence[int], element: types.Type) -> Buffer:
        """Returns the buffer through which warpgroups exchange parts of a tile."""
        parts = self.consumers if len(shape) == 2 and shape[1] % self.consumers == 0 else 1
        return Buffer.of(tuple(shape), dtype_of(element), parts)

    def _find_exchanges(self) -> dict[Operation, list[Buffer]]:
        found, sharing = collections.defaultdict(list), self.sharing
        for use, split in sharing.of_use.items():
            tile = use.value
            if tile not in self.staged and sharing.of_value.get(tile, split) != split and not self.is_shared_use(use):
                found[use.op].append(self.exchange_buffer(tile.type.shape, tile.type.element_type))
            if use.op.name == REDUCTION and use.position == 0 and split in read(use.op, "reduction_dims"):
                shape = (self.consumers, *getattr(use.op.result.type, "shape", ()))
                found[use.op].append(self.exchange_buffer(shape, tile.type.element_type))
        return found

    def _make_rings(self) -> dict[Slot, Ring]:
        dim, spans = self.order.multicast, {}
        for slot in dict.fromkeys(self.slots.values()):
            if slot.issuer == "ahead" and self.is_crowded(slot.loads[0].block):
                slot.issuer = "in place"
                slot.why.append("not ahead of its use: the loop has too many tiles in shared memory")
            buffers = tuple(self.staged[op.result] for op in slot.loads)
            can_share = slot.issuer == "producer" and dim is not None
            multicast = tuple(can_share and is_shared_along(self.body, op, dim or 0) for op in slot.loads)
            key = (buffers, multicast, slot.method, slot.issuer == "producer")
            spans[slot] = (key, *self._life(slot.loads))
        rings: dict[int, Ring] = {}
        numbers = _colours(spans)
        for slot, number in numbers.items():
            ring = rings.setdefault(number, Ring([], *spans[slot][0][:2], is_repeated=False))
            ring.slots.append(slot)
            is_in_loop = any(x.name in tiles.LOOPS for x in ancestors(slot.loads[0]))
            ring.is_repeated |= slot.issuer != "in place" and (is_in_loop or len(ring.slots) > 1)
        return {slot: rings[number] for slot, number in numbers.items()}

    def store_piece(self, op: Operation) -> Buffer:
        """Returns the buffer for one piece of a warpgroup's part of a store. A piece is one panel."""
        tile = Access.of(op).other
        part, dtype = (
            self.sharing.part(tile.type.shape, self.sharing.of_use[Use(op, len(op.operands) - 1)]),
            dtype_of(tile.type.element_type),
        )
        whole = Buffer.of(part, dtype)
        if whole.panel != part:  # One panel is not cut, since that could cut through the threads' shares.
            whole = Buffer.of(part, dtype, widest=max(32, _STORE_PIECE_BYTES // part[0]))
        return dataclasses.replace(whole, shape=whole.panel or part)

    def _why_stored_directly(self, op: Operation) -> str:
        access, asked = Access.of(op), self.options.stores
        reasons = {
            'stores="direct" asks for that': asked == "direct",
            "without a product, the tile is in a layout that stores well": not self.body.dots and asked is None,
            "it has a mask": access.mask is not None or "limits" in op.attributes,
            "it is atomic": "atomic" in op.attributes,
            "another access may use the same elements": op in self.ordered,
            "it is not a matrix of a multiple of 8 rows of 32 bytes": not self.store_piece(op).panel,
        }
        why = next((text for text, holds in reasons.items() if holds), "")
        why = why or loads.why_not_tma(self.body, op, self.store_piece(op))
        if why and asked == "tma":
            with errors.errors_at(op):
                raise ValueError(f"TMA cannot make this store: {why}. Leave out `stores`.")
        return why

    @property
    def store_pieces(self) -> list[Buffer]:
        """The kinds of piece that the stores by TMA have."""
        return list(dict.fromkeys(self.store_piece(op) for op, why in self.why_stored_directly.items() if not why))

    @functools.cached_property
    def _conversion_bytes(self) -> int:
        """What to leave each warpgroup for changing layouts. A slice may need room for its whole tile."""
        sizes = [SHARED_ALIGNMENT_BYTES]
        for op in self.body.ops:
            if op.name in ("vector.extract_strided_slice", "vector.extract") and op.operands[0] in self.body.tiles:
                shape = self.sharing.part(op.operands[0].type.shape, self.sharing.of_use[Use(op, 0)])
            elif op.name in (tile_ops.CONCATENATE.name, REPACK.name):
                whole = Repacking.of(op).stored_shape if op.name == REPACK.name else op.result.type.shape
                shape = self.sharing.part(whole, self.sharing.of_value[op.result])
            else:
                continue
            sizes.append(math.prod(shape) * max(8, types.stored_bits(op.operands[0].type.element_type)) // 8)
        return round_up(max(sizes), SHARED_ALIGNMENT_BYTES)

    def _arrays(self) -> list[tuple[Buffer, int]]:
        """Returns each buffer, and how many copies of it there are."""
        arrays = [(buffer, ring.stages) for ring in set(self.rings.values()) for buffer in ring.buffers]
        arrays += [(place.buffer, 1) for place in set(self.operands.values())]
        arrays += [(piece, STORE_BUFFERS * self.consumers) for piece in self.store_pieces]
        exchanges = [buffer for group in self.exchanges.values() for buffer in group]
        return arrays + [(buffer, 1) for buffer in sorted(exchanges, key=lambda x: x.size_bytes)[-1:]]

    def _shared_bytes(self, with_slices: bool = True) -> int:
        arrays = sum(round_up(buffer.size_bytes * count, SHARED_ALIGNMENT_BYTES) for buffer, count in self._arrays())
        barriers = round_up(512 + sum(16 * (1 + x.stages) for x in set(self.rings.values())), SHARED_ALIGNMENT_BYTES)
        return arrays + barriers + self.consumers * (self._conversion_bytes if with_slices else SHARED_ALIGNMENT_BYTES)

    def _most_useful_stages(self, ring: Ring) -> int:
        others, loop = ring.slots[1:], ring.slots[0].loads[0].parent.operation
        is_only_loop = (
            loop.name == "scf.for" and loop.block == self.body.block and not (others or self.order.persistent)
        )
        return max(1, min(_MOST_STAGES, self.intervals.trips(loop).most)) if is_only_loop else _MOST_STAGES

    def _fit(self, stages: int, room: int, with_slices: bool = True) -> bool:
        for ring in (ring for ring in self.rings.values() if ring.is_repeated):
            ring.stages = self.options.stages or min(stages, self._most_useful_stages(ring))
        return self._shared_bytes(with_slices) <= room

    def _choose_stages(self) -> None:
        limit = shared_memory_limit()
        # A block of one warpgroup, or one without products, leaves room for others on its multiprocessor.
        neighbours = 4 if not self.body.dots else 2 if self.consumers == 1 else 1
        rooms = dict.fromkeys([(limit + SHARED_ALIGNMENT_BYTES) // neighbours - SHARED_ALIGNMENT_BYTES, limit])
        if not any(self._fit(stages, room) for room in rooms for stages in range(_MOST_STAGES, 1, -1)):
            if self.options.stores is None:
                no_room = "shared memory has no room for it"
                self.why_stored_directly = {op: why or no_room for op, why in self.why_stored_directly.items()}
            if not any(self._fit(n, limit, extra) for extra in (True, False) for n in range(_MOST_STAGES, 0, -1)):
                self._refuse(limit)
        # A persistent block can load the next item's invariant tiles while it finishes this one.
        for ring in dict.fromkeys(self.rings.values()):
            if self.order.persistent and not ring.is_repeated and ring.slots[0].issuer == "producer":
                ring.stages = 2
                ring.stages -= self._shared_bytes() > limit

    def _refuse(self, limit: int) -> NoReturn:
        arrays = sorted(self._arrays(), key=lambda entry: -entry[0].size_bytes * entry[1])
        listed = ", ".join(f"{count} of {buffer.dtype}{list(buffer.shape)}" for buffer, count in arrays[:6])
        needed, largest = self._shared_bytes(), arrays[0][0]
        tile = next((x for x in (*self.staged, *self.operands) if tuple(x.type.shape) == largest.shape), None)
        fewer = " Or ask for fewer stages." if (self.options.stages or 1) > 1 else ""
        with errors.errors_at((tile is not None and defining_op(tile)) or self.body.function):
            raise OutOfSharedMemory(
                f"The tiles do not fit shared memory: {listed}. They take {needed:,} bytes, and {self.target.name} has "
                f"{limit:,}. {warpgroups.smaller_tile(largest.shape, needed / limit)}{fewer}"
            )


def make_plan(body: Body, options: Schedule) -> Plan:
    """Returns the plan, with fewer loads in shared memory if all of them do not fit."""
    try:
        return Plan(body, options)
    except OutOfSharedMemory:
        pass
    return Plan(body, options, only_operands=True)
