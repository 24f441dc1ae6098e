"""The in-kernel profiler: `ctx.named_region` marks, kept in shared memory and written out as the kernel ends."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from mgpu.ir import ptx, types
from mgpu.ir.bindings import Value, memref
from mgpu.ir.program import Workspace
from mgpu.ir.values import getelementptr, memref_ptr
from mgpu.lang import intrinsics, timeline
from mgpu.lang.control import Variable, loop
from mgpu.lang.scalars import Scalar, i32, index, minimum
from mgpu.lang.scratch import Arena
from mgpu.lang.threads import (
    WARP_SIZE,
    WARPGROUP_SIZE,
    ThreadSubset,
    block_idx,
    single_thread,
    single_thread_predicate,
    warp_idx,
    warpgroup_idx,
)
from mgpu.lang.trace import current_trace, launch_shape


class ProfilerSpec:
    """Asks for a trace of a kernel's named regions. Each launch writes one file, which Perfetto opens.

    Each warpgroup, or warp if that is the `trace_scope`, gets `entries_per_warpgroup` words of shared memory, and
    a region takes four each time it runs. Later regions are dropped with a warning, whatever `bounds_check` says.
    `dump_path` is a folder. The default stands for $TEST_UNDECLARED_OUTPUTS_DIR, or else the current folder.
    """

    def __init__(
        self,
        entries_per_warpgroup: int,
        dump_path: str | os.PathLike[str] = "sponge",
        trace_scope: ThreadSubset = ThreadSubset.WARPGROUP,
        bounds_check: bool = False,
    ) -> None:
        if not isinstance(entries_per_warpgroup, int) or entries_per_warpgroup < 2 * timeline.EVENT_WORDS:
            raise ValueError(f"entries_per_warpgroup must be an integer of at least 4, not {entries_per_warpgroup!r}.")
        if trace_scope not in (ThreadSubset.WARP, ThreadSubset.WARPGROUP):
            raise ValueError("trace_scope must be ThreadSubset.WARP or ThreadSubset.WARPGROUP.")
        self.entries_per_warpgroup = entries_per_warpgroup
        self.trace_scope = trace_scope
        self.dump_path = os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR", ".") if dump_path == "sponge" else dump_path

    def allocate(self, arena: Arena) -> "OnDeviceProfiler":
        """Sets the profiler up in the kernel being traced."""
        return OnDeviceProfiler(self, arena)


class OnDeviceProfiler:
    """Records events. One thread of each warp or warpgroup, a track, keeps its count in a register."""

    def __init__(self, spec: ProfilerSpec, arena: Arena) -> None:
        shape, trace, by_warp = launch_shape(), current_trace(), spec.trace_scope == ThreadSubset.WARP
        tracks = -(-shape.threads // (WARP_SIZE if by_warp else WARPGROUP_SIZE))
        self._scope, self._names = spec.trace_scope, dict[str, int]()
        self._capacity = spec.entries_per_warpgroup // timeline.EVENT_WORDS
        words = self._capacity * timeline.EVENT_WORDS
        self._track = warp_idx() if by_warp else warpgroup_idx()
        self._events = arena.control_words(tracks * words, types.integer(32), "the profiler's events")
        self._first_word, self._count = self._track * words, Variable(0)
        # A missing or read-only folder is better found now than after the kernel has run.
        folder = os.path.abspath(spec.dump_path)
        os.makedirs(folder, exist_ok=True)
        save = functools.partial(timeline.save, folder, self._names, spec.trace_scope.name.lower())
        log_shape = (math.prod(shape.grid), tracks, len(timeline.HEADER) + words)
        self._log = trace.add_workspace(Workspace(log_shape, np.dtype(np.uint32), consume=save))
        self._start = {"start_time": intrinsics.globaltimer("low"), "start_clock": intrinsics.clock()}
        trace.at_exit("profiler", self._write_out)

    @contextlib.contextmanager
    def record(self, name: str) -> Iterator[None]:
        """Marks the start and the end of the enclosed code."""
        number = self._names.setdefault(str(name), len(self._names))
        self._mark(2 * number)
        yield
        self._mark(2 * number + 1)

    def _mark(self, tag: int) -> None:
        count = self._count.get()
        word = self._first_word + count * timeline.EVENT_WORDS
        ptx.emit(
            "st.shared.v2.b32 [$0], {$1, $2};",
            getelementptr(memref_ptr(self._events), [word], types.integer(32)),
            i32(tag),
            intrinsics.clock(),
            predicate=single_thread_predicate(self._scope) & (count < self._capacity),
        )
        self._count.set(count + 1)

    def _write_out(self) -> None:
        def write(position: Any, value: Value) -> None:
            memref.store(value, self._log, [index(block_idx()), index(self._track), index(position)])

        with single_thread(self._scope):
            end = {"end_time": intrinsics.globaltimer("low"), "end_clock": intrinsics.clock()}
            fields: dict[str, Scalar] = {**self._start, **end, "sm": intrinsics.smid(), "events": self._count.get()}
            for position, field in enumerate(timeline.HEADER):
                write(position, fields[field])
            with loop(minimum(fields["events"], self._capacity) * timeline.EVENT_WORDS) as word:
                write(word + len(timeline.HEADER), memref.load(self._events, [index(self._first_word + word)]))
