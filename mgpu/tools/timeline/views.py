"""A timeline in a terminal, and as a plot."""

import collections
import pathlib
from typing import Any

import numpy as np

from mgpu.tools import figures, terminal
from mgpu.tools.timeline.roles import Role, Timeline

_RUNNING, _REGION = "#c9ced4", "#eef1f4"
_COLOURS = ("#2166ac", "#e08214", "#1b9e77", "#c51b7d", "#7570b3", "#a6761d", "#56b4e9", "#555555")
_LETTERS = "abcdefgh"
_LEAST_SHARE = 0.005
_MOST_ARROWS = 80


def _numbered_causes(timeline: Timeline) -> dict[str, int]:
    """The rarest causes share the last number."""
    return {cause: min(number, len(_COLOURS) - 1) for number, cause in enumerate(timeline.causes())}


def _strip(timeline: Timeline, role: Role, numbers: dict[str, int], width: int) -> Any:
    """Each character shows what the role did for most of its share of the time."""
    from rich.text import Text

    edges = np.linspace(timeline.start, timeline.end, width + 1)
    spent = np.zeros((len(_COLOURS) + 1, width))
    for wait in timeline.shown(role, "wait"):
        spent[numbers[timeline.cause(wait)]] += np.diff(np.clip(edges, wait.start, wait.end))
    spent[-1] = np.diff(np.minimum(edges, role.end)) - spent.sum(axis=0)
    cells = [*zip(_LETTERS, _COLOURS, strict=True), ("=", "dim")]
    return Text.assemble(*(cells[column.argmax()] if column.any() else " " for column in spent.T))


def show(timeline: Timeline) -> None:
    """Prints a strip for each role, and then what each waits on and where."""
    from rich.text import Text

    console, numbers = terminal.console(), _numbered_causes(timeline)
    label_width = max(len(str(role)) for role in timeline.roles) + 2
    width = max(20, min(console.width, 120) - label_width)
    console.print(terminal.printable(timeline.title), style="bold")
    first, last = f"{timeline.start:.2f} µs", f"{timeline.end:.2f} µs"
    console.print(" " * label_width + first + last.rjust(width - len(first)))
    waits = terminal.table("role", ">time", "", "spent", ">count", "at")
    for role in timeline.roles:
        console.print(Text(str(role).ljust(label_width)) + _strip(timeline, role, numbers, width), soft_wrap=True)
        shares = timeline.shares(role)
        life = max(0, min(role.end, timeline.end) - timeline.start)
        running = life / (timeline.end - timeline.start) - sum(share for _, _, share, _ in shares)
        waits.add_row(str(role), f"{max(running, 0):.0%}", "=", "running")
        for cause, line, share, count in shares:
            if share >= _LEAST_SHARE:
                letter = Text(_LETTERS[numbers[cause]], _COLOURS[numbers[cause]])
                waits.add_row("", f"{share:.0%}", letter, f"waiting on {cause}", str(count), terminal.short_path(line))
        regions = collections.defaultdict(list)
        for region in timeline.shown(role, "region"):
            regions[region.name].append(timeline.clipped(region)[1] / (timeline.end - timeline.start))
        for name, parts in regions.items():
            waits.add_row("", f"{sum(parts):.0%}", "", f"in {terminal.printable(name)}", str(len(parts)))
    console.print()
    terminal.show(console, waits)


def _draw_role(axes: Any, timeline: Timeline, row: int, numbers: dict[str, int]) -> None:
    role = timeline.roles[row]
    axes.broken_barh([(0, role.end)], (row - 0.2, 0.4), color=_RUNNING, lw=0)
    waits = timeline.shown(role, "wait")
    colours = [_COLOURS[numbers[timeline.cause(wait)]] for wait in waits]
    axes.broken_barh([timeline.clipped(wait) for wait in waits], (row - 0.2, 0.4), facecolors=colours, lw=0)
    for region in (x for x in timeline.shown(role, "region") if x.depth < 2):
        (start, length), top = timeline.clipped(region), row + 0.22 + 0.17 * region.depth
        axes.broken_barh([(start, length)], (top, 0.16), facecolor=_REGION, edgecolor="#98a1ab", lw=0.4)
        if length / (timeline.end - timeline.start) > len(region.name) / 130:
            axes.text(start + length / 2, top + 0.09, terminal.printable(region.name), size=7, ha="center", va="center")


def _draw_arrows(axes: Any, timeline: Timeline, numbers: dict[str, int]) -> bool:
    """Joins each wait that another role ended to that role's signal, if they are few enough to tell apart."""
    arrows = [
        (wait, origin, row)
        for row, role in enumerate(timeline.roles)
        for wait in timeline.shown(role, "wait")
        if (origin := timeline.row_of(wait.from_track)) is not None and origin != row
        if timeline.start <= wait.from_time and wait.end <= timeline.end
    ]
    for wait, origin, row in arrows if len(arrows) <= _MOST_ARROWS else ():
        edge = 0.2 if row > origin else -0.2
        style = {"arrowstyle": "-|>", "color": _COLOURS[numbers[timeline.cause(wait)]], "lw": 0.7}
        style |= {"shrinkA": 0, "shrinkB": 0, "mutation_scale": 7}
        axes.annotate("", (wait.end, row - edge), (wait.from_time, origin + edge), arrowprops=style)
    return 0 < len(arrows) <= _MOST_ARROWS


def plot(timeline: Timeline, path: pathlib.Path) -> None:
    """Draws a bar for each role, coloured by what it waits on, with its named regions below it."""
    from matplotlib.patches import Patch

    numbers, rows = _numbered_causes(timeline), range(len(timeline.roles))
    seen = {cause for role in timeline.roles for cause, _, share, _ in timeline.shares(role) if share >= _LEAST_SHARE}
    labels = {n: f"waiting on {x if n < len(_COLOURS) - 1 else 'others'}" for x, n in numbers.items() if x in seen}
    with figures.saved_to(path, 10, 1.6 + 0.75 * len(rows) + 0.1 * len(labels)) as figure:
        axes = figure.subplots()
        for row in rows:
            _draw_role(axes, timeline, row, numbers)
        has_arrows = _draw_arrows(axes, timeline, numbers)
        axes.set_yticks(rows, [f"{role.name}\n{role.job}".strip() for role in timeline.roles])
        axes.set(xlim=(timeline.start, timeline.end), ylim=(len(rows) - 0.4, -0.45))
        axes.set_xlabel("µs" + ". An arrow runs from a signal to the end of the wait for it." * has_arrows)
        axes.set_title(terminal.printable(timeline.title), loc="left", weight="bold", size=11)
        keys = [Patch(color=_RUNNING, label="running"), *(Patch(color=_COLOURS[n], label=x) for n, x in labels.items())]
        figure.legend(handles=keys, loc="outside lower center", ncols=min(3, len(keys)), frameon=False)
