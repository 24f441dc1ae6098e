"""A timeline as a plot."""

import pathlib
from typing import Any

from mgpu.tools import figures, terminal
from mgpu.tools.timeline.legend import COLOURS, LEAST_SHARE, numbered_causes
from mgpu.tools.timeline.roles import Timeline

_RUNNING, _REGION = "#c9ced4", "#eef1f4"
_MOST_ARROWS = 80


def _draw_role(axes: Any, timeline: Timeline, row: int, numbers: dict[str, int]) -> None:
    role = timeline.roles[row]
    axes.broken_barh([(0, role.end)], (row - 0.2, 0.4), color=_RUNNING, lw=0)
    waits = timeline.shown(role, "wait")
    colours = [COLOURS[numbers[timeline.cause(wait)]] for wait in waits]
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
        style = {"arrowstyle": "-|>", "color": COLOURS[numbers[timeline.cause(wait)]], "lw": 0.7}
        style |= {"shrinkA": 0, "shrinkB": 0, "mutation_scale": 7}
        axes.annotate("", (wait.end, row - edge), (wait.from_time, origin + edge), arrowprops=style)
    return 0 < len(arrows) <= _MOST_ARROWS


def save(timeline: Timeline, path: pathlib.Path) -> None:
    """Draws a bar for each role, coloured by what it waits on, with its named regions below it."""
    from matplotlib.patches import Patch

    numbers, rows = numbered_causes(timeline), range(len(timeline.roles))
    seen = {cause for role in timeline.roles for cause, _, share, _ in timeline.shares(role) if share >= LEAST_SHARE}
    labels = {n: f"waiting on {x if n < len(COLOURS) - 1 else 'others'}" for x, n in numbers.items() if x in seen}
    with figures.saved_to(path, 10, 1.6 + 0.75 * len(rows) + 0.1 * len(labels)) as figure:
        axes = figure.subplots()
        for row in rows:
            _draw_role(axes, timeline, row, numbers)
        has_arrows = _draw_arrows(axes, timeline, numbers)
        axes.set_yticks(rows, [f"{role.name}\n{role.job}".strip() for role in timeline.roles])
        axes.set(xlim=(timeline.start, timeline.end), ylim=(len(rows) - 0.4, -0.45))
        axes.set_xlabel("µs" + ". An arrow runs from a signal to the end of the wait for it." * has_arrows)
        axes.set_title(terminal.printable(timeline.title), loc="left", weight="bold", size=11)
        keys = [Patch(color=_RUNNING, label="running"), *(Patch(color=COLOURS[n], label=x) for n, x in labels.items())]
        figure.legend(handles=keys, loc="outside lower center", ncols=min(3, len(keys)), frameon=False)
