"""What may be done to an array whose threads still hold parts of a reduction."""

from mgpu.ir import types
from mgpu.ir.bindings import Value
from mgpu.ir.values import constant_value

_NON_DECREASING = frozenset({"exp", "exp2", "tanh", "erf", "round", "round_even", "floor", "ceil"})
_DISTRIBUTES_OVER = {
    "add": frozenset({"add", "sub", "neg"}),
    "prod": frozenset({"mul", "truediv"}),
    "max": _NON_DECREASING | {"max", "fmax"},
    "min": _NON_DECREASING | {"min", "fmin"},
    **{name: frozenset({name}) for name in ("and", "or", "xor")},
}
_NEUTRAL = {"add": 0, "prod": 1, "xor": 0}  # The others may count a value any number of times.


def check_distributes(name: str, pending: str | None) -> None:
    """Refuses an operation that gives another result on the parts than on the whole."""
    if pending is not None and name.removeprefix("approximate ") not in _DISTRIBUTES_OVER.get(pending, ()):
        raise ValueError(
            f"`{name}` does not distribute over this array's unfinished {pending!r} reduction. "
            f"Finish it first, with .reduce({pending!r}, ())."
        )


def check_splat(value: Value, pending: str | None) -> None:
    """Refuses a value that would be counted once for each thread that holds a part."""
    if pending in _NEUTRAL:
        known = constant_value(value)
        if known != _NEUTRAL[pending]:
            raise ValueError(
                f"A layout with unreduced dims would count this {types.element_type(value.type)} value once for each "
                f"part of its {pending!r} reduction. Only the constant {_NEUTRAL[pending]} can be spread over them."
            )
