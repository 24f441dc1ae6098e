"""Reads one block of a profiler's trace as roles: runs of warps that wait at the same lines."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

_TRACK_NAME = re.compile(r"block (\d+), (warp|warpgroup) (\d+)")
_CAUSES = {
    "arrival": "{}",
    "cluster arrival": "{}, here or in a peer block",
    "copy": "loads issued by {}",
    "tensor cores": "MMAs issued by {}",
}
# What a role does, by the kind and the name of its marks.
_JOBS = {
    ("signal", "copy"): "load",
    ("wait", "cp.async"): "load",
    ("signal", "tensor cores"): "MMA",
    ("wait", "tensor cores"): "MMA",
}


@dataclasses.dataclass(frozen=True)
class Span:
    """A named region, a wait or a signal. Times are in µs. A wait at a barrier may know the signal that ended it."""

    kind: str
    name: str
    start: float
    end: float
    depth: int
    line: str = ""
    ended_by: str = ""
    from_track: int = 0
    from_time: float = 0


@dataclasses.dataclass(frozen=True)
class Role:
    """Neighbouring tracks that do the same. `spans` are those of the first."""

    name: str
    job: str
    tracks: tuple[int, ...]
    spans: list[Span]

    @property
    def end(self) -> float:
        """The time of its last mark."""
        return max((span.end for span in self.spans), default=0)

    def __str__(self) -> str:
        return f"{self.name} ({self.job})" if self.job else self.name


@dataclasses.dataclass(frozen=True)
class Timeline:
    """One block, from `start` to `end` in µs since its first mark."""

    title: str
    roles: list[Role]
    start: float
    end: float

    def row_of(self, track: int) -> int | None:
        """Returns the position of the role that has a track."""
        return next((row for row, role in enumerate(self.roles) if track in role.tracks), None)

    def cause(self, wait: Span) -> str:
        """Returns what a wait was for."""
        if wait.name != "barrier":
            return wait.name
        if not wait.ended_by:
            return "a barrier with no arrival from this block"
        row = self.row_of(wait.from_track)
        return _CAUSES.get(wait.ended_by, "{}").format("idle warps" if row is None else self.roles[row].name)

    def clipped(self, span: Span) -> tuple[float, float]:
        """Returns the start and the length of the part of a span that is shown."""
        start = max(span.start, self.start)
        return start, max(0, min(span.end, self.end) - start)

    def shown(self, role: Role, kind: str) -> list[Span]:
        """Returns a role's spans of one kind that reach into the window."""
        return [span for span in role.spans if span.kind == kind and span.end >= self.start and span.start <= self.end]

    def shares(self, role: Role) -> list[tuple[str, str, float, int]]:
        """Returns each cause and line of a role's waits, with its share of the window and its count, largest first."""
        lengths = collections.defaultdict(list)
        for wait in self.shown(role, "wait"):
            lengths[self.cause(wait), wait.line].append(self.clipped(wait)[1] / (self.end - self.start))
        return sorted(((*key, sum(x), len(x)) for key, x in lengths.items()), key=lambda row: -row[2])

    def causes(self) -> list[str]:
        """Returns what the roles wait for, longest first."""
        totals: dict[str, float] = collections.defaultdict(float)
        for cause, _, share, _ in itertools.chain(*map(self.shares, self.roles)):
            totals[cause] += share
        return sorted(totals, key=lambda cause: -totals[cause])


def _spans(events: list[dict[str, Any]], zero: float) -> Iterator[Span]:
    begun: list[float] = []
    for event in events:
        time, details = event["ts"] - zero, event.get("args", {})
        if not math.isfinite(time):
            raise TypeError(f"{event['ts']} is not a time.")
        if event["ph"] == "B":
            begun.append(time)
            continue
        start = begun.pop() if event["ph"] == "E" else time
        cause = details.get("ended_by", ""), details.get("from_tid", 0), details.get("from_ts", zero) - zero
        yield Span(event.get("cat", "region"), event["name"], start, time, len(begun), details.get("line", ""), *cause)


def _role(kind: str, members: list[tuple[int, int, list[Span]]]) -> Role:
    (first, _, spans), last = members[0], members[-1][0]
    name = f"{kind} {first}" if first == last else f"{kind}s {first}-{last}"
    job = ", ".join(dict.fromkeys(job for mark, job in _JOBS.items() if any((x.kind, x.name) == mark for x in spans)))
    return Role(name, job, tuple(track for _, track, _ in members), spans)


def _roles(tracks: dict[int, re.Match[str]], events: dict[int, list[dict[str, Any]]]) -> list[Role]:
    zero = min((events[track][0]["ts"] for track in tracks if events[track]), default=0)
    members = [(int(name[3]), track, list(_spans(events[track], zero))) for track, name in tracks.items()]
    kind = next(iter(tracks.values()))[2]

    def code(member: tuple[int, int, list[Span]]) -> frozenset[tuple[str, str]]:
        # Every warp waits for its stores as the kernel ends, though only one thread of a warpgroup issues any.
        return frozenset((x.name, x.line) for x in member[2] if x.kind != "signal" and x.name != "TMA stores")

    common = frozenset.intersection(*map(code, members))
    runs = itertools.groupby(members, lambda member: (member[0] // 4 if kind == "warp" else member[0], code(member)))
    roles = [(marks, _role(kind, list(run))) for (_, marks), run in runs]
    # Idle warps pass only the barriers that all do.
    working = [role for marks, role in roles if marks != common or role.job]
    return working or [role for _, role in roles]


def read(trace: Any, block: int | None, window: tuple[float, float]) -> Timeline:
    """Returns a block's timeline, or the first's. Raises LookupError or TypeError for what is not the profiler's."""
    events = collections.defaultdict(list)
    blocks: dict[int, dict[int, re.Match[str]]] = collections.defaultdict(dict)
    for event in trace["traceEvents"]:
        if event["ph"] in ("B", "E", "i"):
            events[event["tid"]].append(event)
        elif event["name"] == "thread_name" and (name := _TRACK_NAME.fullmatch(event["args"]["name"])):
            blocks[int(name[1])][event["tid"]] = name
    first = sorted(blocks)[0]
    if (block := first if block is None else block) not in blocks:
        raise ValueError(f"The trace has no block {block}. Its blocks run from {first} to {max(blocks)}.")
    roles = _roles(blocks[block], events)
    length = max(role.end for role in roles)
    about = trace.get("otherData", {})
    kernel = about.get("kernel", "The kernel")
    if not length:
        raise ValueError(f"{kernel} never waits in block {block}. Mark its parts with ctx.named_region.")
    if window[0] >= length:
        raise ValueError(f"The window starts at {window[0]:g} µs, and the block ends at {length:.2f}.")
    where = f", on {about['device']}" if "device" in about else ""
    return Timeline(f"{kernel}, block {block}{where}", roles, window[0], min(window[1], length))
