"""The user's source line: on every op that a body builds, and behind every error."""

import concurrent
import contextlib
import dataclasses
import enum
import functools
import os
import string
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import jax
import jaxlib
import numpy as np

from mgpu.ir.bindings import Location, Module, ir, mlir_globals

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The kernel library is written as a user would write it, so its lines are the ones to report.
_LIBRARY = _PACKAGE + "ops" + os.sep
# So are those of the litmus tests.
_LITMUS = os.path.join(_PACKAGE, "tools", "litmus", "")
# And those of the Pallas kernels that JAX ships.
_REPORTED = (_LIBRARY, _LITMUS, os.path.join(jax.__path__[0], "experimental", "pallas", "ops", ""))
_MACHINERY = (
    _PACKAGE,
    *(module.__path__[0] + os.sep for module in (jax, jaxlib, np, concurrent)),
    *(str(module.__file__) for module in (contextlib, dataclasses, enum, functools, string)),
)

# MLIR's switch for recording lines is process-wide.
_recording = threading.RLock()


@functools.cache
def _prepare_mlir() -> None:
    """Makes the two changes to MLIR that recording lines needs, when the first body is traced."""
    for path in _MACHINERY:
        mlir_globals.register_traceback_file_exclusion(path)
    for path in _REPORTED:
        mlir_globals.register_traceback_file_inclusion(path)
    create = ir.Module.create

    def create_in_its_context(loc: Location | None = None) -> Module:
        with contextlib.nullcontext() if loc is None else loc.context:
            module: Module = create(loc)
            return module

    # While the switch is on, MLIR demands an active context even of a call that is given a location. JAX starts each
    # lowering with such a call, which would fail on every other thread while one traces a kernel. The wrapper stays,
    # since another thread may be just about to call whichever function it last looked up.
    ir.Module.create = staticmethod(create_in_its_context)


class SourceLine(NamedTuple):
    """A line of a user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@contextlib.contextmanager
def user_locations() -> Iterator[None]:
    """Gives each op built inside the innermost line of user code on the stack. Needs an active MLIR context."""
    with _recording:
        _prepare_mlir()
    with _recording, ir.Location.unknown(), ir.loc_tracebacks(max_depth=1):
        try:
            yield
        except RuntimeError as failure:
            # MLIR takes file names as UTF-8, and says only "std::bad_cast" of one that is not.
            line = blamed_line(failure)
            if line is None or line.file.encode(errors="replace").decode() == line.file:
                raise
            raise ValueError(f"The path {line.file!a} is not UTF-8, which JAX needs too. Rename or move it.") from None


@contextlib.contextmanager
def explicit_locations() -> Iterator[None]:
    """Suspends `user_locations`, so that a pass's ops take the location that it enters."""
    with _recording:
        was_recording = mlir_globals.loc_tracebacks_enabled()
        mlir_globals.set_loc_tracebacks_enabled(False)
        try:
            yield
        finally:
            mlir_globals.set_loc_tracebacks_enabled(was_recording)


def is_user_file(path: str) -> bool:
    """Returns whether a frame in this file counts as user code."""
    return path.startswith(_REPORTED) or not path.startswith(_MACHINERY)


def innermost_user_line(frames: Iterator[tuple[FrameType, int]]) -> SourceLine | None:
    """Returns the first line of user code among (frame, line) pairs that are listed innermost first."""
    # A dataclass's generated methods have no file, but do have the globals of the module that defines it.
    own = ((frame, line) for frame, line in frames if is_user_file(frame.f_globals.get("__file__") or ""))
    lines = (SourceLine(frame.f_code.co_filename, line) for frame, line in own)
    return next((line for line in lines if is_user_file(line.file)), None)


def current_line() -> SourceLine | None:
    """Returns the line of user code that is running now."""
    return innermost_user_line(traceback.walk_stack(None))


def blamed_line(error: BaseException) -> SourceLine | None:
    """Returns the last line of user code that an error passed. What the library itself refuses is its caller's."""
    frames = [*reversed(list(traceback.walk_tb(error.__traceback__))), *traceback.walk_stack(None)]
    if frames[0][0].f_code.co_filename.startswith(_LIBRARY):
        frames = [(frame, line) for frame, line in frames if not frame.f_code.co_filename.startswith(_LIBRARY)]
    return innermost_user_line(iter(frames))


def source_line(location: Location) -> SourceLine | None:
    """Returns the line that an MLIR location points to, if it names one."""
    location = ir.Location.from_attr(location.attr, location.context)  # Diagnostics' locations lack their subclass.
    if isinstance(location, ir.FileLineColLoc):
        return SourceLine(location.filename, location.start_line)
    if isinstance(location, ir.NameLoc):
        return source_line(location.child_loc)
    if isinstance(location, ir.CallSiteLoc):
        return source_line(location.callee)
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(source_line, location.locations)), None)
    return None
