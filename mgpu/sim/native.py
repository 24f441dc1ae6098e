"""The simulator's C interface. The structures mirror csrc/sim/api.cc."""

import ctypes
import functools
import json
import operator
from typing import Any

from mgpu.ir.program import MAX_TENSOR_RANK
from mgpu.runtime import native

Extents = ctypes.c_uint64 * MAX_TENSOR_RANK


def _words(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_uint64) for name in names]


class Buffer(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("data", ctypes.c_void_p), *_words("bytes", "writable"))


class TensorMap(ctypes.Structure):
    _fields_ = (
        *_words("type", "rank", "swizzle_bytes", "nan_fill"),
        *((name, Extents) for name in ("dims", "byte_strides", "box", "element_strides")),
    )


class Argument(ctypes.Structure):
    _fields_ = (("value", ctypes.c_char_p), *_words("size", "buffer", "offset"), ("map", ctypes.POINTER(TensorMap)))


class Launch(ctypes.Structure):
    _fields_ = (
        ("ptx", ctypes.c_char_p),
        ("entry", ctypes.c_char_p),
        *_words("ptx_bytes"),
        # The grid, the block, the cluster, the bytes of dynamic shared memory, registers, columns of tensor memory,
        # the GPU's multiprocessors and largest cluster, and whether Mosaic GPU built the kernel.
        ("shape", ctypes.c_uint32 * 15),
        *_words("buffer_count", "argument_count"),
        ("buffers", ctypes.POINTER(Buffer)),
        ("arguments", ctypes.POINTER(Argument)),
    )


class Options(ctypes.Structure):
    _fields_ = _words("seed", "step_limit")  # A limit of 0 stands for the default.


def schedule_options(schedules: int, seed: int, step_limit: int | None) -> list[Options]:
    """Returns the options of each schedule, after checking the user's numbers."""
    bounds = {
        "schedules": (schedules, 1),
        "seed": (seed, 0),
        "step_limit": (1 if step_limit is None else step_limit, 1),
    }
    for name, (value, least) in bounds.items():
        if not least <= operator.index(value) < 2**63:
            raise ValueError(f"`{name}` must be from {least} to 2**63 - 1, not {value}.")
    return [Options(seed + index, step_limit or 0) for index in range(schedules)]


@functools.cache
def _library() -> ctypes.CDLL:
    library = native.library("sim")
    for function in (library.mgpu_sim_run, library.mgpu_sim_begin_recording, library.mgpu_sim_end_recording):
        function.restype = ctypes.c_void_p
    library.mgpu_sim_free.argtypes = [ctypes.c_void_p]
    return library


def _take_json(text: int) -> Any:
    try:
        answer = json.loads(ctypes.string_at(text).decode(errors="replace"))
    finally:
        _library().mgpu_sim_free(text)
    if isinstance(answer, dict) and "error" in answer:
        raise ValueError(answer["error"])
    return answer


def run(launch: Launch, options: Options) -> dict[str, Any]:
    """Runs one launch with all checks and returns its record."""
    return _take_json(_library().mgpu_sim_run(ctypes.byref(launch), ctypes.byref(options)))


def begin_recording(options: Options) -> None:
    """From now on, launches from XLA run with all checks and these options, and leave a record."""
    _take_json(_library().mgpu_sim_begin_recording(ctypes.byref(options)))


def end_recording() -> list[dict[str, Any]]:
    """Returns the records of the launches since `begin_recording`."""
    return _take_json(_library().mgpu_sim_end_recording())
