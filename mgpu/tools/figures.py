"""Plots, through matplotlib, which is an extra and is imported only to draw."""

import contextlib
import importlib.util
import io
import pathlib
import warnings
from collections.abc import Iterator
from typing import Any

from mgpu.tools import files

_SUFFIXES = (".svg", ".png", ".pdf")
_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9.5,
    "svg.hashsalt": "mgpu",  # With no date either, the same data gives the same file.
    "text.parse_math": False,  # A `$` in a user's label is a dollar.
}
_NO_DATE = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


def output_path(text: str) -> pathlib.Path:
    """Returns the path of a plot to write, having checked all that could stop it."""
    path = files.output_path(text, _SUFFIXES)
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError(f"Drawing {path} needs matplotlib. Run `pip install matplotlib`.")
    return path


@contextlib.contextmanager
def saved_to(path: pathlib.Path, width: float, height: float) -> Iterator[Any]:
    """Yields a figure of so many inches, and then writes it in the format that the path's suffix names."""
    import matplotlib
    from matplotlib.figure import Figure

    suffix, content = path.suffix.lower(), io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure((width, height), dpi=130, layout="constrained")
        yield figure
        figure.savefig(content, format=suffix[1:], metadata=_NO_DATE.get(suffix))
    files.write(path, content.getvalue())
