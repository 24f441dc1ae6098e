"""Turns the in-kernel profiler's log into a file in the Trace Event format.

The log is [block, track, word]: the fields of HEADER, then events. An event is a tag (twice its region's number,
plus one for an end) and a reading of the multiprocessor's clock.
"""

import json
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

HEADER = ("events", "sm", "start_time", "start_clock", "end_time", "end_clock")
EVENT_WORDS = 2

# The global timer can tick as rarely as each microsecond, so a shorter kernel cannot calibrate its own clock.
_CALIBRATION_NANOSECONDS = 10_000
_NOMINAL_CYCLES_PER_NANOSECOND = 1.755


def _track_events(
    words: npt.NDArray[np.uint32], start_clock: int, names: Sequence[str]
) -> Iterator[tuple[str, str, int]]:
    """Yields (region, "B" or "E", cycles since the track began), and ends the regions that a full log left open."""
    cycles, last = 0, start_clock
    open_regions: list[str] = []
    for tag, clock in words.reshape(-1, EVENT_WORDS).tolist():
        cycles, last = cycles + (clock - last) % (1 << 32), clock
        if tag % 2:
            open_regions.pop()
        else:
            open_regions.append(names[tag // 2])
        yield names[tag // 2], "BE"[tag % 2], cycles
    for name in reversed(open_regions):
        yield name, "E", cycles


def trace_events(log: npt.NDArray[np.uint32], names: Sequence[str], track_kind: str) -> list[dict[str, Any]]:
    """Returns the log's events, with a process for each multiprocessor and a thread for each track."""
    field = {name: log[..., position] for position, name in enumerate(HEADER)}
    nanoseconds = field["end_time"] - field["start_time"]
    longest = np.unravel_index(nanoseconds.argmax(), nanoseconds.shape)
    rate = _NOMINAL_CYCLES_PER_NANOSECOND
    if nanoseconds[longest] >= _CALIBRATION_NANOSECONDS:
        rate = max(1, int((field["end_clock"] - field["start_clock"])[longest])) / int(nanoseconds[longest])
    starts = (field["start_time"] - field["start_time"].flat[0]).astype(np.int32)
    starts -= starts.min()
    events: list[dict[str, Any]] = []
    for sm in np.unique(field["sm"]).tolist():
        events.append({"name": "process_name", "ph": "M", "pid": sm + 1, "args": {"name": f"SM {sm}"}})
    for number, at in enumerate(np.ndindex(log.shape[:2])):
        where = {"pid": int(field["sm"][at]) + 1, "tid": number + 1}
        label = f"block {at[0]}, {track_kind} {at[1]}"
        events.append({"name": "thread_name", "ph": "M", **where, "args": {"name": label}})
        words = log[at][len(HEADER) :][: int(field["events"][at]) * EVENT_WORDS]
        for name, phase, cycles in _track_events(words, int(field["start_clock"][at]), names):
            events.append({"name": name, "ph": phase, "ts": (int(starts[at]) + cycles / rate) / 1000, **where})
    return events


def save(folder: str, names: Mapping[str, int], track_kind: str, log: npt.NDArray[np.uint32]) -> None:
    """Writes one launch's trace to a new file in `folder`."""
    log = np.asarray(log)
    needed = int(log[..., HEADER.index("events")].max()) * EVENT_WORDS
    if needed > log.shape[-1] - len(HEADER):
        warnings.warn(f"The trace lacks its last regions: entries_per_warpgroup must be {needed}.", stacklevel=1)
    trace = {"displayTimeUnit": "ns", "traceEvents": trace_events(log, list(names), track_kind)}
    descriptor, _ = tempfile.mkstemp(suffix="-trace.json", prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder)
    with open(descriptor, "w") as file:
        json.dump(trace, file)
