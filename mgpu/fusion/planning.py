"""Replacing each fusible call in a graph, with its neighbours, by one launch."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgpu.fusion import terms
from mgpu.fusion.epilogues import Member, Pusher
from mgpu.fusion.fusible import Kernel, fusible_p
from mgpu.fusion.graph import Graph, Node, Value, descendants
from mgpu.fusion.interface import Epilogue, Fusion, Prologue
from mgpu.fusion.placements import Buffer, Placement
from mgpu.fusion.prologues import Puller
from mgpu.fusion.windows import Window
from mgpu.ir import errors


def fuse_calls(graph: Graph) -> None:
    """Rewrites the graph. Earlier kernels go first, so work between two becomes an epilogue, which is the cheaper."""
    while True:
        nodes = graph.nodes()
        calls = [node for node in nodes if node.name == fusible_p.name]
        if not calls:
            return
        pairs = ([calls[0], other] for other in calls[1:] if _can_share(calls[0], other, nodes))
        chosen = next((pair for pair in pairs if Pusher(nodes, pair).joins_the_calls()), calls[:1])
        _Launch(graph, nodes, chosen).install()


def _can_share(first: Node, second: Node, nodes: Sequence[Node]) -> bool:
    kernel: Kernel = first.params["kernel"]
    if not kernel.shared or kernel != second.params["kernel"] or len(first.operands) != len(second.operands):
        return False
    return all(
        x is y if position in kernel.shared else (x.shape, x.dtype) == (y.shape, y.dtype)
        for position, (x, y) in enumerate(zip(first.operands, second.operands, strict=True))
    ) and second not in descendants(nodes, [first])


class _Launch:
    """The plan of one kernel: its terms, and the arrays that it takes and returns."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], calls: Sequence[Node]) -> None:
        self._call, self._kernel = calls[0], calls[0].params["kernel"]
        pusher = Pusher(nodes, calls)
        puller = pusher.puller
        self._operands = self._pull_operands(calls, puller)
        self._refuse_overwritten_refs(pusher)
        wanted = {*graph.outputs, *(x for node in nodes if node not in pusher.absorbed for x in node.operands)}
        self._members = {value: member for value, member in pusher.members.items() if value in wanted}
        self._terms = tuple(member.term for member in self._members.values())
        everything = terms.in_order([*self._terms, *(operand._term for operand in self._operands)])
        self._loads = collections.defaultdict(set)
        for term in everything:
            if isinstance(term, terms.Load):
                self._loads[term.window._buffer].add(term.window)
        self._in_outs: dict[Buffer, Value] = {}
        self._windows = tuple(self._destination(value, member, puller) for value, member in self._members.items())
        used = self._loads.keys() | _shifts(everything, self._windows)
        self._inputs = {x: value for value, x in puller.buffers.items() if x in used and x not in self._in_outs}
        self._notes = tuple(
            f"{node.line or 'An unknown line'}: `{node.name}` stays outside the kernel: {reason}."
            for node, reason in puller.left_out.items()
        )

    def _pull_operands(self, calls: Sequence[Node], puller: Puller) -> tuple[Prologue, ...]:
        puller.start_afresh()
        operands = []
        for number, call in enumerate(calls):
            for position, value in enumerate(call.operands):
                if number == 0 or position not in self._kernel.shared:
                    reach = puller.load if position in self._kernel.plain else puller.pull
                    operands.append(Prologue(value.shape, reach(value, Placement.whole(value.shape))))
        return tuple(operands)

    def _refuse_overwritten_refs(self, pusher: Pusher) -> None:
        for node in pusher.absorbed:
            if node.name == "write" and node.params["cell"] in pusher.puller.cells_read:
                error = ValueError(
                    "mgpu.fuse does not support a prologue that reads a Ref which the same kernel's epilogue writes: "
                    "one tile could overwrite what another has yet to read. Read the Ref outside the fused function."
                )
                errors.locate(error, node.line)
                raise error

    def _destination(self, value: Value, member: Member, puller: Puller) -> Window:
        """Writes in place where each element of the old array is read only by the tile that replaces it."""
        old = member.rest or member.replaces
        buffer = Buffer(value.shape, np.dtype(value.dtype))
        if old is not None:
            loaded = puller.buffer_of(old)
            if self._loads.get(loaded) == {Window(loaded, member.placement)} and loaded not in self._in_outs:
                buffer = loaded
            if member.rest or buffer is loaded:
                self._in_outs[buffer] = old
        return Window(buffer, member.placement)

    def install(self) -> None:
        """Makes the launch the source of the values that it computes."""
        arguments = [*self._inputs.values(), *self._in_outs.values()]
        Node("launch", {}, arguments, self._run, self._call.line).adopt(self._members)

    def _run(self, *arrays: Any) -> list[Any]:
        (result,), count = self._call.results, len(self._inputs)
        written = [window._buffer for window in self._windows]
        fusion = Fusion(
            self._operands,
            Epilogue(result.shape, np.dtype(result.dtype), self._windows, self._terms),
            dict(zip(self._inputs, arrays[:count], strict=True)),
            dict(zip(self._in_outs, arrays[count:], strict=True)),
            tuple(buffer for buffer in written if buffer not in self._in_outs),
            self._notes,
        )
        results = self._kernel.run(fusion)
        return [results[buffer] for buffer in written]


def _shifts(everything: Sequence[terms.Term], outputs: Sequence[Window]) -> set[Buffer]:
    """Returns the scalars that say where dynamic slices start."""
    placements = [window._placement for window in (*terms.windows_of(everything), *outputs)]
    placements += [term.placement for term in everything if isinstance(term, terms.Iota)]
    return {buffer for p in placements for offset in (*p.starts, *p.domain.origins) for buffer, _ in offset.shifts}
