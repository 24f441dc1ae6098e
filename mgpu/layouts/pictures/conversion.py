"""The picture of a conversion: its plan, both layouts, and how far each element travels."""

import collections
from collections.abc import Iterator, Sequence

from mgpu.layouts.convert import plan_convert
from mgpu.layouts.digits import Layout
from mgpu.layouts.exchange import Exchange, Select, Shuffle
from mgpu.layouts.groups import WARP_SIZE
from mgpu.layouts.naming import describe, shape_text
from mgpu.layouts.pictures.banks import describe_transfer
from mgpu.layouts.pictures.elements import cropping, element_panel
from mgpu.layouts.pictures.ownership import KEY, Holders, ownership_panel
from mgpu.layouts.pictures.picture import Panel, Picture, pastel
from mgpu.layouts.staging import Scratch, Staging

_STEPS_LISTED = 12
_ROOMY = Scratch(1 << 30)
_STAYS, _CROSSES_LANES, _CROSSES_WARPS = "#e8ebee", pastel(0.58, 2), pastel(0.06, 2)


def _step(step: Select | Shuffle) -> str:
    if isinstance(step, Select):
        return f"v{step.if_set} if bit {step.bit} of the thread's index is set, else v{step.if_clear}"
    if step.distance is not None:
        return f"v{step.source} of lane ^ {step.distance}"
    return f"v{step.source} of lanes {', '.join(map(str, step.lanes[:8]))}, ..."


def _exchange(plan: Exchange) -> Iterator[str]:
    if not plan.steps:
        yield "Every element stays in its thread, so registers are only renamed or permuted."
        return
    selects = plan.words * len(plan.steps) - plan.shuffles
    yield f"Every element stays in its warp: {plan.shuffles} shuffles and {selects} selects."
    yield f"A thread starts with v0 to v{len(plan.inputs) - 1}, each of {32 * plan.words} bits, and then computes:"
    for number, step in enumerate(plan.steps[:_STEPS_LISTED], len(plan.inputs)):
        yield f"  v{number} = {_step(step)}"
    if len(plan.steps) > _STEPS_LISTED:
        yield f"  and {len(plan.steps) - _STEPS_LISTED} more."
    else:
        yield f"It ends with {', '.join(f'v{number}' for number in plan.results)}."


def _staging(plan: Staging) -> Iterator[str]:
    rounds = f", in {len(plan.round_offsets)} rounds" if len(plan.round_offsets) > 1 else ""
    swizzle = f" with a {plan.store_memory.swizzle}-byte swizzle" if plan.store_memory.is_swizzled else ""
    yield f"Elements cross warps, so they go through {plan.scratch_bytes:,} bytes of shared memory{swizzle}{rounds}:"
    yield f"  {describe_transfer(plan.store, plan.store_memory, is_store=True)}, and a barrier;"
    yield f"  {describe_transfer(plan.load, plan.load_memory, is_store=False)}, and a barrier."


def _journeys(source: Layout, target: Layout) -> Panel:
    """Names the nearest thread that has what each thread wants."""
    wanted_by, owners = Holders(target), collections.defaultdict(list)
    for thread, elements in () if source.is_uniform else zip(source.threads.members, source.table, strict=True):
        for element in elements.tolist():
            owners[element].append(thread)

    def journey(flat: int) -> tuple[int, int]:
        thread, _ = wanted_by(flat)
        return min(owners.get(flat, [thread]), key=lambda owner: owner ^ thread), thread

    def look(run: Sequence[int]) -> tuple[str, str]:
        start, end = journey(run[0])
        if start == end:
            return "", _STAYS
        return f"{start}>{end}", _CROSSES_LANES if start // WARP_SIZE == end // WARP_SIZE else _CROSSES_WARPS

    return element_panel("moves", source.shape, journey, look)


def draw_conversion(source: Layout, target: Layout, element_bits: int, scratch: Scratch = _ROOMY) -> Picture:
    """Returns a picture of `plan_convert`'s plan for two layouts that are bound to one shape."""
    plan = plan_convert(source, target, element_bits, scratch)
    notes = [
        *(_staging(plan) if isinstance(plan, Staging) else _exchange(plan)),
        f"The cost is about {plan.cost:g} issue slots of each warp.",
        KEY,
        "A move is from>to: blue within a warp, orange between warps. Grey elements stay in their thread.",
        *cropping(source.shape),
    ]
    panels = [ownership_panel("from", source), ownership_panel("to", target), _journeys(source, target)]
    title = f"{describe(source)} to {describe(target)}, {shape_text(source.shape)} of {element_bits} bits"
    return Picture(title, notes, panels)
