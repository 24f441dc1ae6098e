"""What a benchmark measured, as a table and as JSON."""

import dataclasses
import json
import math
import pathlib
import statistics
from typing import Any

from mgpu.layouts.naming import shape_text
from mgpu.tools import files
from mgpu.tools.bench.measure import Comparison
from mgpu.tools.workloads import Shape

_FORMAT, _VERSION = "mgpu bench", 1


@dataclasses.dataclass(frozen=True)
class Row:
    """One shape. `work` is the operations or bytes of one call."""

    shape: Shape
    work: int
    times: Comparison

    @property
    def rates(self) -> tuple[float, float]:
        """mgpu's rate and the peer's, in the median round."""
        return self.times.rates(self.work)

    def __str__(self) -> str:
        rates = " ".join(f"{rate:8.4g}" for rate in self.rates)
        ratios = f"{self.times.ratio:.3f} ({min(self.times.speedups):.3f}, {max(self.times.speedups):.3f})"
        return f"{shape_text(self.shape):>20} {rates}  {ratios}  {' '.join(self.times.peer_kernels)}"


@dataclasses.dataclass(frozen=True)
class Run:
    """One command's results. `flags` are the switches that it was given."""

    workload: str
    flags: list[str]
    dtype: str
    dimensions: str
    unit: str
    peer: str
    device: str
    versions: dict[str, str]
    rounds: int
    rows: list[Row]

    @property
    def title(self) -> str:
        return " ".join([self.workload, *self.flags])

    @property
    def mean_ratio(self) -> float:
        return statistics.geometric_mean(row.times.ratio for row in self.rows)

    def heading(self) -> str:
        """Returns the lines above the rows."""
        return (
            f"{self.device}, {self.dtype}, normal inputs, {self.unit} by CUPTI, median of {self.rounds} rounds\n"
            f"{self.dimensions:>20} {'mgpu':>8} {self.peer:>8}  ratio (least, most)   the peer's kernels"
        )

    def footing(self) -> str:
        """Returns the line below the rows, which a single row lacks."""
        return f"{'geometric mean':>20} {'':17}  {self.mean_ratio:.3f}\n" if len(self.rows) > 1 else ""


def save(run: Run, path: pathlib.Path) -> None:
    """Writes every round's times, and beside them the figures of the table."""
    rows = [
        {
            "shape": row.shape,
            "work": row.work,
            "rate": row.rates[0],
            "peer_rate": row.rates[1],
            "ratio": row.times.ratio,
            "milliseconds": row.times.ours,
            "peer_milliseconds": row.times.peer,
            "peer_kernels": row.times.peer_kernels,
        }
        for row in run.rows
    ]
    document = {"format": _FORMAT, "version": _VERSION, **vars(run), "rows": rows}
    files.write(path, json.dumps(document, indent=1) + "\n")


def _row(saved: dict[str, Any]) -> Row:
    ours, peer = ([float(time) for time in saved[key]] for key in ("milliseconds", "peer_milliseconds"))
    if not ours or len(ours) != len(peer) or not all(0 < x < math.inf for x in (*ours, *peer, saved["work"])):
        raise ValueError("a row needs positive work, and a positive time for each side in each round")
    return Row(
        tuple(map(int, saved["shape"])), saved["work"], Comparison(ours, peer, (*map(str, saved["peer_kernels"]),))
    )


def load(path: pathlib.Path) -> Run:
    """Reads what `save` wrote."""
    saved = files.read_json(path)
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        raise ValueError(f"{path} holds no benchmark. `mgpu bench WORKLOAD --json FILE` writes one.")
    if saved.get("version") != _VERSION:
        raise ValueError(f"{path} has version {saved.get('version')!r}, and this mgpu reads only {_VERSION}.")
    try:
        if not saved["rows"]:
            raise ValueError("it has no rows")
        return Run(
            **{name: str(saved[name]) for name in ("workload", "dtype", "dimensions", "unit", "peer", "device")},
            flags=list(map(str, saved["flags"])),
            versions=dict(saved["versions"]),
            rounds=int(saved["rounds"]),
            rows=list(map(_row, saved["rows"])),
        )
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged: {cause}.") from None
