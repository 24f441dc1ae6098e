"""What can be read off a portable kernel's jaxpr: who uses each reference, and which carries count a loop's steps."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core

from mgpu.tile.interpreter import CALLS

READS = frozenset({"get", "masked_load"})
_CALLS = CALLS | dict.fromkeys(("remat2", "checkpoint", "scan", "run_scoped"), "jaxpr")


def opened(jaxpr: Any) -> Any:
    """Returns a ClosedJaxpr's jaxpr. Later releases have one class for both."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def while_operands(eqn: core.JaxprEqn, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
    """Splits a `while`'s operands into its condition's constants, its body's, and its carries."""
    first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    return operands[:first], operands[first:second], operands[second:]


def scan_operands(eqn: core.JaxprEqn, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
    """Splits a `scan`'s operands into its constants, its carries, and the arrays that it steps through."""
    if "ft_in" in eqn.params:
        first, count, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        first, count = eqn.params["num_consts"], eqn.params["num_carry"]
    return operands[:first], operands[first : first + count], operands[first + count :]


def _inner(eqn: core.JaxprEqn) -> list[tuple[Any, Sequence[Any]]]:
    """Returns the jaxprs that an equation runs, each with the atoms that its first variables stand for."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        return [(branch, eqn.invars[1:]) for branch in params["branches"]]
    if name == "while":
        for_condition, for_body, _ = while_operands(eqn, eqn.invars)
        return [(params["cond_jaxpr"], for_condition), (params["body_jaxpr"], for_body)]
    return [(params[_CALLS[name]], eqn.invars)] if name in _CALLS else []


def equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Yields a jaxpr's equations, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner, _ in _inner(eqn):
            yield from equations(inner)


def accesses(jaxpr: Any, ref: core.Var) -> Iterator[core.JaxprEqn]:
    """Yields the equations that read or write a reference, at any depth."""
    for eqn in (eqn for eqn in jaxpr.eqns if any(x is ref for x in eqn.invars)):
        if not (inner := _inner(eqn)):
            yield eqn
        for called, atoms in inner:
            own = opened(called).constvars if eqn.primitive.name == "run_scoped" else opened(called).invars
            for variable in (variable for variable, atom in zip(own, atoms, strict=False) if atom is ref):
                yield from accesses(opened(called), variable)


def is_used_whole(jaxpr: Any, ref: core.Var) -> bool:
    """Returns whether every access of a reference is a plain read or write of all of it."""

    def is_whole(eqn: core.JaxprEqn) -> bool:
        if eqn.primitive.name not in ("get", "swap", "addupdate"):
            return False
        transforms = eqn.params["tree"].unflatten(eqn.invars[1 + (eqn.primitive.name != "get") :])
        spans = (pair for x in transforms for pair in zip(getattr(x, "indices", [None]), x.shape, strict=False))
        return all(
            all(isinstance(getattr(x, name, None), int) for name in ("start", "size", "stride"))
            and (x.start, x.size, x.stride) == (0, size, 1)
            for x, size in spans
        ) and all(hasattr(x, "indices") for x in transforms)

    return all(map(is_whole, accesses(jaxpr, ref)))


def increments(body: Any, count: int) -> dict[int, int]:
    """Returns, for those of a loop's `count` carries that are integers and grow by a constant, that constant."""
    jaxpr = opened(body)
    made, found = {out: eqn for eqn in jaxpr.eqns for out in eqn.outvars}, {}
    for position, (old, new) in enumerate(zip(jaxpr.invars[len(jaxpr.invars) - count :], jaxpr.outvars, strict=False)):
        if old.aval.shape or old.aval.dtype.kind != "i" or isinstance(new, core.Literal):
            continue
        if new is old:
            found[position] = 0
        elif (eqn := made.get(new)) is not None and eqn.primitive.name == "add" and eqn.invars[0] is old:
            found |= {position: int(eqn.invars[1].val)} if isinstance(eqn.invars[1], core.Literal) else {}
    return found
