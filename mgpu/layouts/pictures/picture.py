"""A picture as grids of labelled cells, their places on a canvas, and their SVG."""

import colorsys
import dataclasses
import html
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

_FONT, _CHARACTER, _LINE, _MARGIN = 11, 6.7, 17, 14  # Pixels, in a monospaced font.
_LEAST_TEXT_WIDTH, _MOST_WIDTH_SIDE_BY_SIDE = 640, 2000
_INK, _FAINT = "#1c2128", "#66707b"


class Cell(NamedTuple):
    """A box that is `span` columns wide."""

    text: str
    colour: str
    span: int = 1


@dataclasses.dataclass(frozen=True)
class Panel:
    """A grid. Each row's cells fill it from the left."""

    title: str
    rows: Sequence[Sequence[Cell]]
    row_labels: Sequence[str]

    @property
    def columns(self) -> int:
        """The width of the widest row."""
        return max(sum(cell.span for cell in row) for row in self.rows)

    @property
    def column_characters(self) -> float:
        """The width of a column that lets each cell hold its text and a space."""
        return max((len(cell.text) + 1) / cell.span for row in self.rows for cell in row)

    @property
    def step(self) -> int:
        """The columns from one numbered column to the next."""
        return max(cell.span for row in self.rows for cell in row)


class Box(NamedTuple):
    """A filled rectangle on the canvas."""

    x: float
    y: float
    width: float
    height: float
    colour: str


class Label(NamedTuple):
    """A line of text on the canvas. `y` is its baseline, and `anchor` is "start", "middle" or "end"."""

    x: float
    y: float
    text: str
    anchor: str = "start"
    colour: str = _INK
    is_bold: bool = False


class Canvas:
    """Everything to draw, in pixels from the top left."""

    font_size = _FONT

    def __init__(self) -> None:
        self.boxes: list[Box] = []
        self.labels: list[Label] = []
        self.width, self.height = 0, 0

    def reach(self, x: float, y: float) -> None:
        """Grows to hold a point and a margin."""
        self.width, self.height = max(self.width, round(x) + _MARGIN), max(self.height, round(y) + _MARGIN)

    def write(self, x: float, y: float, text: str, is_bold: bool = False) -> float:
        """Adds a line of text below `y`, and returns where it ends."""
        self.labels.append(Label(x, y + _FONT, text, is_bold=is_bold))
        self.reach(x + len(text) * _CHARACTER, y + _LINE)
        return y + _LINE

    def place(self, panel: Panel, left: float, top: float) -> None:
        """Adds a panel, with its title and the numbers of its rows and columns."""
        top = (self.write(left, top, panel.title, is_bold=True) if panel.title else top) + _LINE
        left, unit = left + _gutter(panel), panel.column_characters * _CHARACTER
        for column in range(0, panel.columns, panel.step):
            self.labels.append(Label(left + column * unit + 2, top - 4, str(column), colour=_FAINT))
        for number, (row, name) in enumerate(zip(panel.rows, panel.row_labels, strict=True)):
            x, y = left, top + number * _LINE
            self.labels.append(Label(x - 5, y + _FONT + 1, name, "end", _FAINT))
            for cell in row:
                self.boxes.append(Box(x, y, cell.span * unit - 1, _LINE - 1, cell.colour))
                self.labels.append(Label(x + (cell.span * unit - 1) / 2, y + _FONT + 1, cell.text, "middle"))
                x += cell.span * unit
            self.reach(x, y + _LINE)


def _gutter(panel: Panel) -> float:
    return max(map(len, panel.row_labels)) * _CHARACTER + 6


def _width(panel: Panel) -> float:
    grid = _gutter(panel) + panel.columns * panel.column_characters * _CHARACTER
    return max(grid, len(panel.title) * _CHARACTER) + 2 * _MARGIN


@dataclasses.dataclass(frozen=True, repr=False)
class Picture:
    """A title, some sentences and some grids. A notebook shows it, and `svg()` gives its file."""

    title: str
    notes: Sequence[str]
    panels: Sequence[Panel]

    def __repr__(self) -> str:
        return "\n".join([self.title, *self.notes])

    def canvas(self) -> Canvas:
        """Lays the panels out below the text: side by side if they are equally tall and few enough pixels wide."""
        canvas, widths = Canvas(), [_width(panel) for panel in self.panels]
        in_a_row = sum(widths) <= _MOST_WIDTH_SIDE_BY_SIDE and len({len(panel.rows) for panel in self.panels}) == 1
        characters = int(max(_LEAST_TEXT_WIDTH, (sum if in_a_row else max)(widths) - 2 * _MARGIN) / _CHARACTER)
        top = canvas.write(_MARGIN, _MARGIN, self.title, is_bold=True)
        for note in self.notes:
            for line in textwrap.wrap(note, characters):
                top = canvas.write(_MARGIN, top, line)
        for number, panel in enumerate(self.panels):
            left = _MARGIN + sum(widths[:number]) * in_a_row
            canvas.place(panel, left, top + _MARGIN if in_a_row else canvas.height)
        return canvas

    def svg(self) -> str:
        """Returns the picture as an SVG document."""
        canvas = self.canvas()
        width, height = canvas.width, canvas.height
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            f'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="{_FONT}">',
            f'<title>{html.escape(self.title)}</title><rect width="100%" height="100%" fill="white"/>',
        ]
        parts += [
            f'<rect x="{box.x:.1f}" y="{box.y:g}" width="{box.width:.1f}" height="{box.height:g}" fill="{box.colour}"/>'
            for box in canvas.boxes
        ]
        for label in (label for label in canvas.labels if label.text):
            style = f'text-anchor="{label.anchor}" fill="{label.colour}"' + ' font-weight="bold"' * label.is_bold
            text = html.escape(label.text).replace("  ", "&#160;&#160;")  # SVG would fold an indent.
            parts.append(f'<text x="{label.x:.1f}" y="{label.y:g}" {style}>{text}</text>')
        return "\n".join([*parts, "</svg>\n"])

    _repr_svg_ = svg


def pastel(hue: float, shade: int = 0) -> str:
    """Returns a colour that dark text is legible on. Hues run from 0 to 1, and shades from 0 to 3."""
    channels = colorsys.hls_to_rgb(hue % 1, 0.9 - 0.065 * shade, 0.65)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
