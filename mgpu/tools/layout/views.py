"""A picture in a terminal, or in a file."""

import io
import math
import pathlib
from collections.abc import Iterator
from typing import Any

from mgpu.layouts.pictures.picture import Panel, Picture
from mgpu.tools import files, terminal

_PNG_SCALE = 2
_ANCHORS = {"start": "ls", "middle": "ms", "end": "rs"}


def _bands(panel: Panel, width: int) -> Iterator[Any]:
    """Yields a panel's lines, in as many bands of columns as the terminal's width calls for."""
    from rich.text import Text

    unit, gutter = math.ceil(panel.column_characters), max(map(len, panel.row_labels)) + 1
    band = max(1, (width - gutter) // (unit * panel.step)) * panel.step * unit
    numbers = "".join(str(column).ljust(panel.step * unit) for column in range(0, panel.columns, panel.step))
    lines = [("", Text(numbers, "dim"))] + [
        (label, Text.assemble(*((x.text.center(x.span * unit), f"#000000 on {x.colour}") for x in row)))
        for label, row in zip(panel.row_labels, panel.rows, strict=True)
    ]
    for start in range(0, panel.columns * unit, band):
        if start:
            yield Text()
        yield from (
            Text.assemble((f"{label} ".rjust(gutter), "dim"), line[start : start + band]) for label, line in lines
        )


def show(picture: Picture) -> None:
    """Prints a picture."""
    console = terminal.console()
    console.print(picture.title, style="bold")
    console.print("\n".join(picture.notes))
    for panel in picture.panels:
        console.print(f"\n{panel.title}".rstrip(), style="bold")
        for line in _bands(panel, console.width):
            console.print(line, soft_wrap=True)


def _png(picture: Picture) -> bytes:
    import matplotlib
    from PIL import Image, ImageDraw, ImageFont  # It comes with matplotlib, and is quicker at many small labels.

    canvas, folder = picture.canvas(), pathlib.Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = [
        ImageFont.truetype(folder / f"DejaVuSansMono{x}.ttf", _PNG_SCALE * canvas.font_size) for x in ("", "-Bold")
    ]
    image, content = Image.new("RGB", (_PNG_SCALE * canvas.width, _PNG_SCALE * canvas.height), "white"), io.BytesIO()
    pen = ImageDraw.Draw(image)
    for box in canvas.boxes:
        pen.rectangle([_PNG_SCALE * x for x in (box.x, box.y, box.x + box.width, box.y + box.height)], box.colour)
    for label in canvas.labels:
        place = _PNG_SCALE * label.x, _PNG_SCALE * label.y
        pen.text(place, label.text, label.colour, fonts[label.is_bold], _ANCHORS[label.anchor])
    image.save(content, "png")
    return content.getvalue()


def save(picture: Picture, path: pathlib.Path) -> None:
    """Writes a picture as SVG or PNG, as the path's suffix says."""
    files.write(path, picture.svg() if path.suffix.lower() == ".svg" else _png(picture))
