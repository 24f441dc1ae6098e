"""Rules for the ops between the two levels, which pin their layouts."""

from collections.abc import Iterable
from typing import Any

from mgpu.dialect import mixing
from mgpu.dialect.attributes import Transforms, from_layout_attr
from mgpu.dialect.candidates import Candidates
from mgpu.dialect.custom_primitive import CUSTOM_PRIMITIVE, shared_refs_among
from mgpu.dialect.rules.rule import MemoryCost, Rule, Site, Step, Way
from mgpu.dialect.rules.transfers import require_transforms
from mgpu.ir.bindings import Operation

_BECAUSE = "lane-level code holds it so"


def _pin_all(attributes: Any, tiles: Any, candidates: Candidates) -> tuple[Any, ...]:
    return tuple(candidates.pin(from_layout_attr(x), tile) for x, tile in zip(attributes, tiles, strict=True))


def _register_ways(site: Site, candidates: Candidates) -> Iterable[Way]:
    layout = site.op.attributes["layout"]
    used, defined = (_pin_all([layout] * len(tiles), tiles, candidates) for tiles in (site.inputs, site.outputs))
    return [Way(used, defined, pinned_because=_BECAUSE)]


def _from_registers(step: Step) -> Any:
    return mixing.array_of(step.operands, step.op.results[0].type, step.way.results[0])


def _primitive_ways(site: Site, candidates: Candidates) -> Iterable[Way]:
    """The site uses the op's tiles and then the returned ones, and defines the block's and then the results."""
    layouts = _pin_all([*site.op.attributes["in_layouts"], *site.op.attributes["out_layouts"]], site.inputs, candidates)
    return [Way(layouts, layouts, pinned_because=_BECAUSE)]


def _primitive_transforms(op: Operation, position: int) -> list[Transforms]:
    earlier = len(shared_refs_among(list(op.operands)[:position]))
    is_shared = shared_refs_among([op.operands[position]])
    return [Transforms.from_attr(op.attributes["in_transforms"][earlier])] if is_shared else []


def _primitive_cost(step: Step) -> MemoryCost:
    for position, operand in enumerate(step.operands):
        for wanted in _primitive_transforms(step.op, position):
            require_transforms(operand, wanted)
    return MemoryCost()


RULES = {
    mixing.TO_REGISTERS.name: Rule(_register_ways, lambda step: list(step.operands[0].registers.flat)),
    mixing.FROM_REGISTERS.name: Rule(_register_ways, _from_registers),
    # Lowering inlines its block, with these as the arguments.
    CUSTOM_PRIMITIVE.name: Rule(
        _primitive_ways, lambda step: list(step.operands), _primitive_cost, asks_for=_primitive_transforms
    ),
}
