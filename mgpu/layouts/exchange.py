"""Moving elements within a warp, by selects and shuffles."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from mgpu.layouts.arithmetic import ceil_div, next_power_of_two
from mgpu.layouts.groups import WARP_SIZE, WARPGROUP, ThreadGroup
from mgpu.layouts.radix import Table


class Select(NamedTuple):
    """Value `if_set` in the threads whose index has `bit` set, and value `if_clear` in the rest."""

    bit: int
    if_set: int
    if_clear: int


class Shuffle(NamedTuple):
    """Value `source`, as lane `lanes[thread]` of the same warp has it."""

    source: int
    lanes: Table

    @property
    def distance(self) -> int | None:
        """The XOR that takes every lane to the one it reads, if there is one."""
        distances = self.lanes ^ np.arange(len(self.lanes)) % WARP_SIZE
        return int(distances[0]) if (distances == distances[0]).all() else None


@dataclasses.dataclass(frozen=True, eq=False)
class Exchange:
    """A straight-line program over numbered values: first the `inputs`, then one for each step.

    Each value is a row of slots that travel together, so they can share 32-bit words. `inputs` holds the source
    slots as [value, element], `outputs` the target slots likewise, and `results` the value that fills each row.
    Steps know a thread by its place in `threads.warps`.
    """

    inputs: Table
    steps: tuple[Select | Shuffle, ...]
    results: tuple[int, ...]
    outputs: Table
    element_bits: int
    threads: ThreadGroup = WARPGROUP

    @property
    def words(self) -> int:
        """The 32-bit words in one value."""
        return ceil_div(self.inputs.shape[1] * self.element_bits, 32)

    @property
    def shuffles(self) -> int:
        """The shuffle instructions that one warp issues."""
        return self.words * sum(isinstance(step, Shuffle) for step in self.steps)

    @property
    def cost(self) -> float:
        """Roughly the issue slots that one warp spends."""
        return self.words * len(self.steps) + self.shuffles

    @property
    def scratch_bytes(self) -> int:
        """An exchange needs no shared memory."""
        return 0


class SelectTree:
    """Builds the selects by which each thread picks its own one of the first `inputs` values."""

    def __init__(self, inputs: int) -> None:
        self.steps: list[Select | Shuffle] = []
        self._inputs = inputs
        self._known: dict[Select, int] = {}

    def add(self, step: Select | Shuffle) -> int:
        """Appends a step and returns its value's number."""
        self.steps.append(step)
        return self._inputs + len(self.steps) - 1

    def choose(self, choices: Table) -> int:
        """Returns the number of a value that is value `choices[thread]` in each thread. -1 accepts any."""
        wanted = choices[choices >= 0]
        if (wanted == wanted[0]).all():
            return int(wanted[0])
        padding = next_power_of_two(len(choices)) - len(choices)
        clear, is_set = np.split(np.append(choices, [-1] * padding) if padding else choices, 2)
        if ((clear == is_set) | (clear < 0) | (is_set < 0)).all():
            return self.choose(np.maximum(clear, is_set))
        step = Select(len(clear).bit_length() - 1, self.choose(is_set), self.choose(clear))
        if step not in self._known:
            self._known[step] = self.add(step)
        return self._known[step]


def stays_in_warps(held: Table, wanted: Table) -> bool:
    """Returns whether each warp already holds every element that it wants. -1 is no element."""
    warps = len(held) // WARP_SIZE
    pairs = zip(np.split(wanted, warps), np.split(held, warps), strict=True)
    return all(np.isin(w[w >= 0], h).all() for w, h in pairs)


def route(held: Table, wanted: Table) -> tuple[tuple[Select | Shuffle, ...], tuple[int, ...]]:
    """Returns steps that give each thread the elements `wanted[thread]`, and the value that holds each column."""
    if (held - held[0] == (wanted - wanted[0])[:, :1]).all() and (wanted - wanted[0] == (held - held[0])[:, :1]).all():
        column_of = {element: column for column, element in enumerate(held[0].tolist())}
        if all(element in column_of for element in wanted[0].tolist()):
            return (), tuple(column_of[element] for element in wanted[0].tolist())
    picks = _local_picks(held, wanted)
    tree = SelectTree(held.shape[1])
    for sends, lanes, fills in _rounds(held, wanted, picks):
        value = tree.add(Shuffle(tree.choose(sends), lanes))
        receivers = np.flatnonzero(fills >= 0)
        picks[receivers, fills[receivers]] = value
    results = tuple(tree.choose(column) for column in picks.T)
    return tuple(tree.steps), results


def _local_picks(held: Table, wanted: Table) -> Table:
    """Returns the column of `held` that has each wanted element in the same thread, or -1 to fetch it."""
    columns = [{element: column for column, element in enumerate(row)} for row in held.tolist()]
    picks = np.array([[own.get(e, -1) for e in row] for own, row in zip(columns, wanted.tolist(), strict=True)])
    picks[wanted < 0] = -1
    is_missing = (picks < 0) & (wanted >= 0)
    missing = is_missing[(wanted >= 0).any(axis=1)].sum(axis=1)
    if (missing != missing[0]).any():
        # The slowest thread sets the number of shuffles. Treating all alike keeps the selects regular.
        picks[:, is_missing.any(axis=0)] = -1
    return picks


def _rounds(held: Table, wanted: Table, picks: Table) -> list[Table]:
    """Schedules the shuffles greedily, which for bit permutations finds the optimal XOR pattern.

    Each round has three rows: the column that each thread sends, the lane it reads, and the column that fills.
    """
    rounds: list[Table] = []
    idle = np.array([np.full(len(held), -1), np.arange(len(held)) % WARP_SIZE, np.full(len(held), -1)])
    for first in range(0, len(held), WARP_SIZE):
        holders = collections.defaultdict(list)
        for (lane, column), element in np.ndenumerate(held[first : first + WARP_SIZE]):
            holders[element].append((lane, column))
        pending = [
            {
                column: sorted(holders[wanted[first + lane, column]], key=lambda holder: holder[0] ^ lane)
                for column in np.flatnonzero((picks[first + lane] < 0) & (wanted[first + lane] >= 0)).tolist()
            }
            for lane in range(WARP_SIZE)
        ]
        number = 0
        while any(pending):
            if number == len(rounds):
                rounds.append(idle.copy())
            _fill_round(rounds[number][:, first : first + WARP_SIZE], pending)
            number += 1
    return rounds


def _fill_round(round_: Table, pending: list[dict[int, list[tuple[int, int]]]]) -> None:
    sending: dict[int, int] = {}
    for lane, needs in enumerate(pending):
        options = ((column, *holder) for column, holders in needs.items() for holder in holders)
        for column, source, sent in options:
            if sending.setdefault(source, sent) == sent:
                round_[0, source], round_[1, lane], round_[2, lane] = sent, source, column
                del needs[column]
                break
