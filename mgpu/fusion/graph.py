"""A JAX function as one flat graph of values, which fusion rewrites and then runs."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from mgpu.ir.locations import SourceLine

_Item = TypeVar("_Item")


@dataclasses.dataclass(eq=False)
class Value:
    """An array. It is an input, a scalar `constant`, or a result of its `node`."""

    aval: Any
    node: "Node | None" = None
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, which is empty for what is not an array."""
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def dtype(self) -> Any:
        """The dtype, or None for what is not an array."""
        return getattr(self.aval, "dtype", None)


@dataclasses.dataclass(eq=False)
class Node:
    """One operation. `run` takes its operands' arrays and returns a list of results."""

    name: str
    params: dict[str, Any]
    operands: list[Value]
    run: Callable[..., Sequence[Any]]
    line: SourceLine | None = None
    has_effects: bool = False
    results: list[Value] = dataclasses.field(default_factory=list)

    def adopt(self, results: Iterable[Value]) -> "Node":
        """Makes this the node that computes those values."""
        self.results = list(results)
        for value in self.results:
            value.node = self
        return self


@dataclasses.dataclass
class Graph:
    """The values that are wanted, and the nodes with effects, in the order that they must run."""

    outputs: list[Value]
    effects: list[Node]

    def nodes(self) -> list[Node]:
        """Returns each node that matters, after those that it depends on."""
        roots = [*self.effects, *(value.node for value in self.outputs if value.node)]
        return needs_first(roots, lambda node: [x.node for x in node.operands if x.node])

    def run(self, inputs: dict[Value, Callable[[], Any]]) -> list[Any]:
        """Returns the outputs. An input is read only if something needs it."""
        arrays: dict[Value, Any] = {}

        def read(value: Value) -> Any:
            if value not in arrays:
                arrays[value] = inputs[value]() if value.constant is None else value.constant
            return arrays[value]

        for node in self.nodes():
            arrays.update(zip(node.results, node.run(*map(read, node.operands)), strict=True))
        return [read(value) for value in self.outputs]


def needs_first(roots: Sequence[_Item], needs: Callable[[_Item], Sequence[_Item]]) -> list[_Item]:
    """Returns the roots in turn, each after all that it needs. A long chain would overflow a recursive walk."""
    done: dict[_Item, None] = {}
    pending = list(roots)[::-1]
    while pending:
        missing = [] if pending[-1] in done else [x for x in needs(pending[-1]) if x not in done]
        pending += reversed(missing)
        if not missing:
            done[pending.pop()] = None
    return list(done)


def descendants(nodes: Sequence[Node], roots: Iterable[Node]) -> set[Node]:
    """Returns the roots and all that depends on them, among nodes that are in order."""
    found = set(roots)
    for node in nodes:
        if any(value.node in found for value in node.operands):
            found.add(node)
    return found
