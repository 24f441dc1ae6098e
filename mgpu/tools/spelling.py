"""Reads shapes and names as people type them."""

import difflib
import re
from collections.abc import Iterable

_MOST_LISTED = 12


def positive(text: str) -> int:
    """Reads a whole number above 0."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a positive integer.")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    """Reads `64x32`, `64X32`, `64,32`, `64 32`, `(64, 32)`, `[64, 32]` or `(64,)`."""
    bare = re.sub(r"^\((.*)\)$|^\[(.*)\]$", r"\1\2", text.strip()).strip().removesuffix(",")
    try:
        return tuple(map(positive, re.split(r"\s*[xX×*,]\s*|\s+", bare)))
    except ValueError:
        raise ValueError(f"{text!r} is not a shape. Write positive sizes, as in 64x32.") from None


def shape_text(sizes: Iterable[int], between: str = "x") -> str:
    """Writes a shape."""
    return between.join(map(str, sizes))


def plain(name: str) -> str:
    """Drops what people vary in a name: its case and its punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that was most likely meant, if any is close."""
    spellings = {plain(each): each for each in known}
    close = difflib.get_close_matches(plain(name), spellings, n=1, cutoff=0.55)
    return spellings[close[0]] if close else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns a sentence with the nearest known name, or else with the first few."""
    names = list(known)
    if meant := nearest(name, names):
        return f"Did you mean {meant}?"
    return f"Choose from {', '.join(names[:_MOST_LISTED])}{', ...' if names[_MOST_LISTED:] else '.'}"
