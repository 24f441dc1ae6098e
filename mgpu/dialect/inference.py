"""Layout inference: the cheapest layouts for a module's tiles and storage for its buffers.

Each site picks one of its rule's ways, and each buffer one of its kind's options. The cost is the sum of the ways',
of each op's memory accesses, and of a conversion wherever a use wants another layout than its tile has.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mgpu.dialect import buffers, mixing, solver, tiles
from mgpu.dialect.buffers import MemoryKind, Placed
from mgpu.dialect.candidates import Candidates, describe, travel_bits
from mgpu.dialect.conflicts import Constraint, Variable, check_consistent
from mgpu.dialect.rules import rule_for
from mgpu.dialect.rules.rule import MemoryCost, Rule, Site, Step, Way, one_layout
from mgpu.dialect.solver import Costs
from mgpu.dialect.tiles import Use, errors_at
from mgpu.ir import locations
from mgpu.ir.bindings import Operation, Value, func, ir
from mgpu.lang.context import LaunchContext
from mgpu.lang.trace import KernelTrace, launch_shape, tracing
from mgpu.layouts import Layout, WGSplatFragLayout

_TRIPS_PER_LOOP = 8
_SPREADING_ROUNDS = 4
_TILE_FIX = "Remove one of the pins, or free some shared memory for the conversion."

CARRY = Rule(one_layout, lambda step: None)


class Buffer(NamedTuple):
    """A buffer's variable, and the ways to store it."""

    variable: int
    kind: MemoryKind
    options: list[Any]


@dataclasses.dataclass(eq=False)
class Problem:
    """A module's decisions and their costs. Site i is variable i; buffers follow."""

    ops: list[Operation]
    candidates: Candidates
    sites: list[Site] = dataclasses.field(default_factory=list)
    origins: dict[Value, tuple[int, int]] = dataclasses.field(default_factory=dict)  # A tile's site, and which result.
    buffers: dict[Value, Buffer] = dataclasses.field(default_factory=dict)
    accessors: dict[Value, list[Use]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    variables: list[Variable] = dataclasses.field(default_factory=list)
    constraints: list[Constraint] = dataclasses.field(default_factory=list)
    remarks: dict[int, tuple[tuple[int, ...], Any]] = dataclasses.field(default_factory=dict)

    def solve(self) -> list[int]:
        """Returns the option that each variable takes."""
        check_consistent(self.variables, self.constraints)
        return solver.minimise([v.size for v in self.variables], [c.costs for c in self.constraints])

    def place(self, ref: Value, choice: Any) -> Any:
        """Builds a reference as lane-level code takes it, given the option of each variable."""
        root, views = buffers.trace_views(ref)
        if (buffer := self.buffers.get(root)) is None:
            return Placed(ref)
        return buffer.kind.place(root, views, buffer.options[choice[buffer.variable]])


def pose(module: Operation, scratch_bytes: int) -> Problem:
    """States the problem for a module in which each warpgroup may use that much more shared memory."""
    walked = list(tiles.walk(module))
    problem = Problem([op for op, _ in walked], Candidates(scratch_bytes))
    _find_sites(problem, walked)
    _find_ways(problem)
    _add_register_costs(problem)
    _find_buffers(problem)
    with _sandbox() as ctx:
        _add_memory_costs(problem, ctx)
    return problem


def _find_sites(problem: Problem, walked: Sequence[tuple[Operation, int]]) -> None:
    is_tile = tiles.find_tiles(problem.ops).__contains__
    for op, depth in walked:
        with errors_at(op):
            for site in _sites_of(op, is_tile, _TRIPS_PER_LOOP**depth):
                sources = (problem.sites[problem.origins[use.value][0]] for use in site.uses)
                site.is_uniform = site.rule.keeps_splats and all(source.is_uniform for source in sources)
                problem.origins.update({value: (len(problem.sites), i) for i, value in enumerate(site.definitions)})
                problem.sites.append(site)


def _sites_of(op: Operation, is_tile: Any, weight: float) -> Iterator[Site]:
    name = op.name
    if name in tiles.CONTROL_FLOW:
        for carry in tiles.carries(op):
            if is_tile(carry.definitions[0]):
                yield Site(op, CARRY, *carry, weight)
        return
    if name in tiles.TERMINATORS or name == mixing.RETURN.name:
        return
    uses, definitions = [Use(op, i) for i in range(len(op.operands))], list(op.results)
    if name == mixing.CUSTOM_PRIMITIVE.name:
        (block,) = op.regions[0].blocks
        end = block.operations[len(block.operations) - 1].operation
        uses += [Use(end, i) for i in range(len(end.operands))]
        definitions = [*block.arguments, *definitions]
    uses, definitions = [use for use in uses if is_tile(use.value)], list(filter(is_tile, definitions))
    if uses or definitions or name.startswith("mgpu."):
        if (rule := rule_for(name)) is None:
            raise NotImplementedError(
                f"{name} does not work on tiles. Open the tile with mgpu.dialect.to_fragments, and use lane-level code."
            )
        yield Site(op, rule, uses, definitions, weight)


def _signature(site: Site) -> Hashable:
    """Sites with the same signature have the same ways."""
    op = site.op
    attributes = () if site.rule is CARRY else tuple(op.attributes[name] for name in op.attributes)
    return op.name, site.is_uniform, attributes, tuple(site.inputs), tuple(site.outputs)


def _ways_of(site: Site, candidates: Candidates) -> list[Way]:
    if site.is_uniform:
        splats = ([WGSplatFragLayout(x.shape).bind(x.shape) for x in side] for side in (site.inputs, site.outputs))
        return [Way(*map(tuple, splats), pinned_because="all of its elements are equal")]  # type: ignore[misc]
    with errors_at(site.op):
        ways = list(site.rule.ways(site, candidates))
        if not ways:
            raise ValueError(
                f"{site.op.name} needs shared memory, and none is left. Use less scratch or smaller tiles."
            )
    return ways


def _find_ways(problem: Problem) -> None:
    """Spreads candidates from op to op, in both directions, until they settle."""
    alike = collections.defaultdict(list)
    for site in problem.sites:
        alike[_signature(site)].append(site)
    for _ in range(_SPREADING_ROUNDS):
        known = problem.candidates.count
        for group in alike.values():
            group[0].ways = _ways_of(group[0], problem.candidates)
            for layout in (layout for way in group[0].ways for layout in way.operands + way.results):
                problem.candidates.offer(layout)
        if problem.candidates.count == known:
            break
    for first, *others in alike.values():
        for site in others:
            site.ways = first.ways


def _add_register_costs(problem: Problem) -> None:
    tables: dict[Hashable, Any] = {}
    for number, site in enumerate(problem.sites):
        problem.variables.append(Variable(len(site.ways), "a tile", _way_describer(site.ways), _TILE_FIX))
        costs = np.array([way.cost for way in site.ways], float) * site.weight
        problem.constraints.append(Constraint(Costs((number,), costs), site.op))
        for position, use in enumerate(site.uses):
            source, result = problem.origins[use.value]
            ways, bits = problem.sites[source].ways, travel_bits(use.value.type)
            key = (id(ways), result, id(site.ways), position, bits)
            if key not in tables:
                held, wanted = [way.results[result] for way in ways], [way.operands[position] for way in site.ways]
                tables[key] = _conversion_costs(held, wanted, bits, problem.candidates)
            table, refusal = tables[key]
            weight = site.weight if use.op == site.op else problem.sites[source].weight
            costs_of_use = solver.normalised(Costs((source, number), table * max(weight, site.weight)))
            if refusal:
                origin = locations.source_line(problem.sites[source].op.location)
                refusal = f"Its tile, from {origin}, would have to be converted. {refusal}"
            problem.constraints.append(Constraint(costs_of_use, site.op, refusal))


def _way_describer(ways: Sequence[Way]) -> Any:
    return lambda option: ", ".join(map(describe, dict.fromkeys(ways[option].operands + ways[option].results)))


def _conversion_costs(held: list[Layout], wanted: list[Layout], bits: int, candidates: Candidates) -> tuple[Any, str]:
    table, refusal = np.zeros((len(held), len(wanted))), ""
    for (row, source), (column, target) in itertools.product(enumerate(held), enumerate(wanted)):
        try:
            table[row, column] = 0 if source == target else candidates.conversion(source, target, bits).cost
        except ValueError as error:
            cause = str(error).removesuffix(" Pass a buffer of that size as scratch=.")
            table[row, column], refusal = (
                math.inf,
                f"From {describe(source)} to {describe(target)}: {cause} {_TILE_FIX}",
            )
    return table, refusal


def _find_buffers(problem: Problem) -> None:
    for op in problem.ops:
        if op.name not in buffers.VIEWS or op.name.startswith("mgpu."):
            for position, operand in enumerate(op.operands):
                if tiles.is_reference(operand):
                    problem.accessors[buffers.trace_views(operand)[0]].append(Use(op, position))
    for root, uses in problem.accessors.items():
        rules = [(use, rule) for use in uses if (rule := rule_for(use.op.name)) is not None and rule.memory_cost]
        if not rules or (kind := buffers.kind_of(root)) is None:
            continue
        options = kind.options(root, [option for use, rule in rules for option in rule.asks_for(*use)])
        number = len(problem.variables)
        problem.buffers[root] = Buffer(number, kind, options)
        subject = f"the buffer {'x'.join(map(str, root.type.shape))}x{root.type.element_type}"
        problem.variables.append(Variable(len(options), subject, [str(x) for x in options].__getitem__, kind.fix))
        only_plain = np.array([0 if option == buffers.PLAIN else math.inf for option in options])
        inferred = {use for use, _ in rules}
        for use in uses:
            if use not in inferred:
                refusal = "Lane-level code reads and writes a buffer as it is declared."
                problem.constraints.append(Constraint(Costs((number,), only_plain), use.op, refusal))


@contextlib.contextmanager
def _sandbox() -> Iterator[LaunchContext]:
    """A throwaway kernel, in which lane-level code can be tried without changing the real one."""
    module = ir.Module.create()
    function = func.FuncOp("trial", ([], []), ip=ir.InsertionPoint(module.body))
    block = function.add_entry_block()
    try:
        with tracing(KernelTrace(launch_shape(), block)), ir.InsertionPoint(block):
            yield LaunchContext(module)
    finally:
        function.operation.erase()


def _add_memory_costs(problem: Problem, ctx: LaunchContext) -> None:
    known: dict[Hashable, Any] = {}
    for number, site in enumerate(problem.sites):
        if site.rule.memory_cost is None:
            continue
        refs = [operand for operand in site.op.operands if tiles.is_reference(operand)]
        roots = dict.fromkeys(buffers.trace_views(ref)[0] for ref in refs)
        scope = (number, *(problem.buffers[root].variable for root in roots if root in problem.buffers))
        key = (id(site.ways), *refs)
        if key not in known:
            known[key] = _memory_costs(problem, site, scope, ctx)
        table, remarks, refusal = known[key]
        problem.remarks[number] = (scope, remarks)
        problem.constraints.append(Constraint(Costs(scope, table * site.weight), site.op, refusal))


def _memory_costs(problem: Problem, site: Site, scope: tuple[int, ...], ctx: LaunchContext) -> tuple[Any, Any, str]:
    assert site.rule.memory_cost is not None
    sizes = [problem.variables[variable].size for variable in scope]
    table, remarks, refusals = np.full(sizes, math.inf), np.full(sizes, "", object), []
    for storage in itertools.product(*map(range, sizes[1:])):
        choice = dict(zip(scope[1:], storage, strict=True))
        operands = None
        for option, way in enumerate(site.ways):
            try:
                operands = operands or [
                    problem.place(x, choice) if tiles.is_reference(x) else x for x in site.op.operands
                ]
                found: MemoryCost = site.rule.memory_cost(Step(site.op, way, operands, ctx))
                table[option, *storage], remarks[option, *storage] = found
            except (ValueError, NotImplementedError) as error:
                refusals.append(str(error))
    # The commonest refusal is the one that does not depend on the storage tried.
    return table, remarks, collections.Counter(refusals).most_common(1)[0][0] if refusals else ""
