"""Arguments as they are written after `--args`, and arrays to stand for them."""

import ast
import os
import re
from typing import Any

import jax
import numpy as np

from mgpu.ir import types
from mgpu.runtime import samples
from mgpu.tools import spelling

_ARRAY = re.compile(r"([A-Za-z]\w*)\s*(?::(.*)|(\[.*\]))")
_KEYWORD = re.compile(r"(\w+)\s*=\s*(.*)", re.DOTALL)
_BARE_SHAPE = re.compile(r"\d+(\s*[xX×,]\s*\d+)*")


def _array(text: str) -> jax.ShapeDtypeStruct | None:
    if not (match := _ARRAY.fullmatch(text)):
        return None
    sizes = match[3] or match[2]
    return jax.ShapeDtypeStruct(spelling.shape(sizes) if sizes.strip("[]() ") else (), spelling.dtype(match[1]))


def parse(text: str) -> tuple[str | None, Any]:
    """Reads an array such as `bf16:64x32` or `bf16[64,32]`, or `name=value`. Returns any name, and the value."""
    keyword = _KEYWORD.fullmatch(text.strip())
    name, value = keyword.groups() if keyword else (None, text.strip())
    if array := _array(value):
        return name, array
    if not name:
        example = f"f32:{value}" if _BARE_SHAPE.fullmatch(value) else "bf16:64x32"
        raise ValueError(f"{text!r} is neither an array with its type, such as {example}, nor name=value.")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError, TypeError):
        return name, value


def generated(shapes: list[Any], seed: int, largest_integer: int) -> list[Any]:
    """Replaces each ShapeDtypeStruct: floats are standard normal, and integers run from 0 to the largest."""
    wanted = [x for x in shapes if isinstance(x, jax.ShapeDtypeStruct)]
    size = sum(x.size * x.dtype.itemsize for x in wanted)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if 4 * size > memory:
        raise ValueError(f"The inputs take {size:,} bytes, over a quarter of this computer's memory. Use smaller ones.")
    rng = np.random.default_rng(seed)

    def draw(x: jax.ShapeDtypeStruct) -> Any:
        is_float = types.is_signed(x.dtype) is None
        return samples.normal(x, rng) if is_float else samples.uniform(x, rng, 0, largest_integer)

    return [draw(x) if isinstance(x, jax.ShapeDtypeStruct) else x for x in shapes]
