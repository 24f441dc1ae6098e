"""Benchmarks as bars: a panel for each run, and a pair of bars for each shape."""

import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgpu.layouts.naming import shape_text
from mgpu.tools import figures
from mgpu.tools.bench.results import Run

_OURS, _PEER = "#2166ac", "#b3bac2"
_BAR = 0.38
_INCHES_A_ROW, _INCHES_AROUND = 0.46, 1.2


def _draw(axes: Any, run: Run) -> None:
    places = np.arange(len(run.rows))
    longest = max(max(row.rates) for row in run.rows)
    for side, (name, colour, ink) in enumerate((("mgpu", _OURS, "white"), (run.peer, _PEER, "black"))):
        rates = [row.rates[side] for row in run.rows]
        heights = places + (side - 0.5) * _BAR
        axes.barh(heights, rates, _BAR, color=colour, label=name)
        for height, rate in zip(heights, rates, strict=True):
            fits = rate > longest / 8
            style = {"ha": "right", "color": ink, "xytext": (-3, 0)} if fits else {"xytext": (3, 0)}
            axes.annotate(f"{rate:.4g}", (rate, height), textcoords="offset points", va="center", size=8, **style)
    for place, row in zip(places, run.rows, strict=True):
        axes.text(longest * 1.03, place, f"{row.times.ratio:.2f}×", va="center", weight="bold")
    axes.set_yticks(places, [shape_text(row.shape, "×") for row in run.rows])
    axes.set(xlim=(0, longest * 1.12), ylim=(len(places) - 0.45, -0.55), ylabel=run.dimensions.replace("x", "×"))
    mean = f"; geometric mean {run.mean_ratio:.2f}×" if len(run.rows) > 1 else ""
    axes.set_xlabel(f"{run.unit} on {run.device}, median of {run.rounds} rounds{mean}")
    axes.set_title(f"{run.title}, {run.dtype}", loc="left", weight="bold", size=11)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)


def save(runs: Sequence[Run], path: pathlib.Path) -> None:
    """Draws the runs one below another."""
    heights = [len(run.rows) * _INCHES_A_ROW for run in runs]
    with figures.saved_to(path, 8.5, sum(heights) + _INCHES_AROUND * len(runs)) as figure:
        for axes, run in zip(figure.subplots(len(runs), squeeze=False, height_ratios=heights).flat, runs, strict=True):
            _draw(axes, run)
