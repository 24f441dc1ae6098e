"""Checking the arguments that the matmul family shares. The errors follow those of jnp."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgpu.ops.gemm.product import Options

_FLOATS = ("bfloat16", "float16", "float32")
_FP8 = ("float8_e4m3fn", "float8_e5m2")
# The types that a result can have, by the operands' type. The first is the default.
_RESULTS = {
    **{name: (name, *(other for other in _FLOATS if other != name)) for name in _FLOATS},
    **dict.fromkeys(_FP8, (*_FLOATS, *_FP8)),
    "int8": ("int32", *_FLOATS),
    "float64": ("float64", *_FLOATS),
}
# TMA's coordinates are signed 32-bit numbers, and the last tile may reach past the edge.
_LONGEST_SIDE = 2**31 - 2**16


def check_arrays(name: str, *operands: Any, ranks: tuple[int, ...] = ()) -> None:
    """Refuses an argument that is not an array, has a side too long, or lacks its rank in `ranks`."""
    for position, operand in enumerate(operands):
        if not isinstance(operand, (jax.Array, np.ndarray)):
            raise TypeError(f"{name} requires ndarray arguments, got {type(operand)} at position {position}.")
        if (operand.ndim != ranks[position]) if ranks else operand.ndim == 0:
            raise ValueError(
                f"{name} input operand {position} must have ndim {ranks[position] if ranks else 'at least 1'}, but "
                f"it has shape {operand.shape}. Reshape it."
            )
        if max(operand.shape) > _LONGEST_SIDE:
            raise ValueError(f"{name} takes sides of up to {_LONGEST_SIDE:,}, got {operand.shape}. Split it.")


def check_depths(name: str, a: Any, b: Any, a_depth: int, b_depth: int, hint: str = "") -> None:
    """Refuses contracting dimensions that differ."""
    if a_depth != b_depth:
        raise TypeError(
            f"{name} requires contracting dimensions to have the same shape, got ({a_depth},) and ({b_depth},), "
            f"from operands of shapes {a.shape} and {b.shape}.{hint}"
        )


def result_dtype(name: str, out_dtype: Any, allowed: tuple[str, ...] = _FLOATS) -> np.dtype[Any]:
    """Returns the type that was asked for, or the first that is allowed."""
    dtype = jnp.dtype(allowed[0] if out_dtype is None else out_dtype)
    if dtype.name not in allowed:
        raise TypeError(f"{name}'s out_dtype must be one of {', '.join(allowed)} for these operands, got {dtype}.")
    return dtype


def options_of(name: str, a: Any, b: Any, precision: Any, out_dtype: Any) -> Options:
    """Returns a product's options, or refuses its types."""
    names = [jax.dtypes.canonicalize_dtype(x.dtype).name for x in (a, b)]
    if names[0] not in _RESULTS or (names[0] != names[1] and not set(names) <= set(_FP8)):
        raise TypeError(
            f"{name} requires two operands of one of the types {', '.join(_RESULTS)}, got {a.dtype} and {b.dtype}. "
            "Use .astype(), or mgpu.ops.quantized_matmul for integer weights."
        )
    return Options(result_dtype(name, out_dtype, _RESULTS[names[0]]), _is_precise(name, precision, names[0]))


def _is_precise(name: str, precision: Any, dtype: str) -> bool:
    precision = jax.default_matmul_precision.value if precision is None else precision
    levels = []
    for entry in precision if isinstance(precision, (tuple, list)) else (precision,):
        try:
            levels.append(jax.lax.Precision(entry))
        except ValueError:
            raise ValueError(
                f"{name}'s precision must be a jax.lax.Precision, its name, or a pair of them, got {precision!r}."
            ) from None
    if dtype in _FP8:
        return any(level != jax.lax.Precision.DEFAULT for level in levels)
    return dtype == "float32" and jax.lax.Precision.HIGHEST in levels
