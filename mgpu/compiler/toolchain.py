"""Finding NVIDIA's ptxas, nvdisasm and libdevice, in wheels or in a local toolkit."""

import functools
import importlib.util
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from mgpu.compiler import disk_cache

# The first release that reads the PTX version that mgpu writes, and that knows every target.
OLDEST_RELEASE = (12, 9)

# CUDA 12's wheel comes first: its cubins run on the drivers of both CUDA 12 and CUDA 13.
_WHEEL_FOLDERS = ("cuda_nvcc", "cu13")
_HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")
_DEFAULT_HOME = Path("/usr/local/cuda")
_NVCC_WHEEL = "'nvidia-cuda-nvcc-cu12>=12.9'"
_WHEELS = {"ptxas": _NVCC_WHEEL, "libdevice": _NVCC_WHEEL, "nvdisasm": "nvidia-cuda-nvdisasm"}


class ToolchainError(RuntimeError):
    """One of NVIDIA's tools is missing, too old or broken."""


def wheel_folders() -> list[Path]:
    """Returns the folders that NVIDIA's wheels install into."""
    spec = importlib.util.find_spec("nvidia")
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def toolkit_homes() -> Iterator[Path]:
    """Yields the roots of the local toolkits, the user's choice first."""
    yield from (Path(os.environ[name]) for name in _HOME_VARIABLES if os.environ.get(name))
    for folder in os.get_exec_path():
        if (ptxas := Path(folder, "ptxas")).is_file():
            yield ptxas.resolve().parent.parent
    yield _DEFAULT_HOME


def _roots() -> Iterator[Path]:
    yield from (folder / name for name in _WHEEL_FOLDERS for folder in wheel_folders())
    yield from toolkit_homes()


def _candidates(tool: str, relative: str) -> Iterator[Path]:
    if chosen := os.environ.get(f"MGPU_{tool.upper()}"):
        yield Path(chosen).absolute()
        return
    yield from (path for root in _roots() if (path := root / relative).is_file())
    yield from (path for folder in os.get_exec_path() if (path := Path(folder, tool)).is_file())


@functools.cache
def version(program: Path) -> str:
    """Returns all that a tool says of its version, or nothing if it does not run."""

    def ask() -> str:
        return subprocess.run([program, "--version"], capture_output=True, text=True, timeout=30, check=True).stdout

    try:
        return disk_cache.cached(["version", disk_cache.file_identity(program)], ask)
    except (OSError, UnicodeError, subprocess.SubprocessError):
        return ""


def _release(program: Path) -> tuple[int, int] | None:
    match = re.search(r"release (\d+)\.(\d+)", version(program))
    return (int(match[1]), int(match[2])) if match else None


def _missing(tool: str, needed: str, found: list[str]) -> ToolchainError:
    variable = f"MGPU_{tool.upper()}"
    return ToolchainError(
        f"mgpu needs {needed}, and found {'; '.join(dict.fromkeys(found)) or 'none'}. "
        f"Run `pip install {_WHEELS[tool]}`, "
        + (f"and unset {variable}." if os.environ.get(variable) else f"or set {variable} to its path.")
    )


def find_program(tool: str) -> Path:
    """Returns the first `ptxas` or `nvdisasm` that is recent enough."""
    rejected = []
    for path in _candidates(tool, f"bin/{tool}"):
        release = _release(path)
        if release and release >= OLDEST_RELEASE:
            return path
        rejected.append("{}.{} at {}".format(*release, path) if release else f"{path}, which does not run")
    raise _missing(tool, "{} {}.{} or newer".format(tool, *OLDEST_RELEASE), rejected)


def find_libdevice() -> Path:
    """Returns the bitcode of NVIDIA's math library."""
    for path in _candidates("libdevice", "nvvm/libdevice/libdevice.10.bc"):
        if path.is_file():
            return path
    raise _missing("libdevice", "libdevice.10.bc for this kernel's math functions", [])
