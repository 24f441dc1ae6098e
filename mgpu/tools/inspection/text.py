"""A summary or a stage, in a terminal."""

import math
from collections.abc import Sequence

from mgpu.tools import terminal
from mgpu.tools.inspection.listings import Stretch
from mgpu.tools.inspection.summary import Section

_BAR_WIDTH, _TITLE_WIDTH = 20, 15


def _bar(start: float, end: float) -> str:
    first = min(int(start * _BAR_WIDTH), _BAR_WIDTH - 1)
    return ("·" * first + "█" * max(1, math.ceil(end * _BAR_WIDTH) - first)).ljust(_BAR_WIDTH, "·")


def show_summary(title: str, sections: Sequence[Section]) -> None:
    """Prints each section's sentence, and below it its rows with their bars."""
    from rich.padding import Padding
    from rich.text import Text

    console = terminal.console()
    console.print(title, style="bold")
    labels = max((len(row.label) for section in sections for row in section.rows), default=0)
    labels = min(labels, console.width * 2 // 5)
    for section in sections:
        heading = terminal.table("", "", header=False)
        style = "bold red" if section.title == "Warning" else "bold"
        heading.add_row(Text(section.title.ljust(_TITLE_WIDTH - 2), style), section.text)
        terminal.show(console, heading)
        rows = terminal.table("", ">", "", "", header=False)
        rows.columns[0].width, rows.columns[1].width = labels, 7
        room = max(8, console.width - labels - _BAR_WIDTH - 15)
        for row in section.rows:
            detail = Text(row.detail, "dim")
            detail.truncate(room, overflow="ellipsis")
            rows.add_row(row.label, row.figure, Text(_bar(*row.bar), "blue"), detail)
        if section.rows:
            terminal.show(console, Padding(rows, (0, 0, 1, 2), expand=False))


def show_stage(title: str, stage: str, stretches: Sequence[Stretch]) -> None:
    """Prints code with each stretch's Python above it, as a comment. In a pipe, MLIR, LLVM and PTX stay valid."""
    import pygments
    from pygments.formatters.terminal import TerminalFormatter

    from mgpu.tools.inspection.lexers import lexer

    console, mark, stage_lexer = terminal.console(), ";" if stage == "llvm" else "//", lexer(stage)
    has_colour = console.color_system is not None and not console.no_color

    def comment(text: str) -> None:
        # ptxas refuses anything outside ASCII, even in a comment.
        line = f"{mark} {text if has_colour else text.encode('ascii', 'backslashreplace').decode()}"
        print(f"\033[1;35m{line}\033[0m" if has_colour else line)

    comment(title)
    for stretch in stretches:
        if source := stretch.source:
            comment(f"{terminal.short_line(source)}: {terminal.source_text(source)}")
        if has_colour:
            print(pygments.highlight(stretch.abridged + "\n", stage_lexer, TerminalFormatter()), end="")
        else:
            print(stretch.text)
