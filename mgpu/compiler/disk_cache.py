"""The compiler's results on disk, shared by all processes. Whatever goes wrong here costs only time.

An entry is one file, named by the hash of its inputs: a checksum of that name and the rest, then compressed JSON.
"""

import contextlib
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from mgpu.compiler.whole_files import replace_file

_Value = TypeVar("_Value")

# Part of every name, so that entries of another format are never read, and age out.
_FORMAT_VERSION = 1
_DEFAULT_BYTES = 512 << 20
# Each folder gets an equal share of the limit, so that a write looks at few files.
_FOLDERS = 16
# Nothing else is ever deleted. The suffix marks a write in progress, or one that was killed.
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.\w+\.part)?")


def cached(inputs: Sequence[str], compute: Callable[[], _Value]) -> _Value:
    """Returns what `compute` gave for these inputs, in any process. JSON must be able to hold it."""
    share, root = size_limit() // _FOLDERS, root_folder()
    if not share or root is None:
        return compute()
    name = hashlib.sha256(json.dumps([_FORMAT_VERSION, *inputs]).encode()).hexdigest()
    path = root / name[0] / name
    with contextlib.suppress(OSError, ValueError, zlib.error):
        return _read(path, share)
    value = compute()
    with contextlib.suppress(OSError):
        _write(path, value, share)
    return value


def file_identity(path: Path) -> str:
    """Returns text that changes when the file does, without reading it."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def digest(path: Path | str) -> str:
    """Returns a hash of a file. Each stage counts its own source among its inputs, so no edit goes unnoticed."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def root_folder() -> Path | None:
    """Returns where the cache is, if it can be anywhere."""
    if chosen := os.environ.get("MGPU_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return base / "mgpu" if base.is_absolute() else None  # Some accounts have no home.


def size_limit() -> int:
    """Returns the most bytes that the cache keeps."""
    text = os.environ.get("MGPU_CACHE_SIZE") or str(_DEFAULT_BYTES)
    if not text.isdecimal():
        raise ValueError(f"MGPU_CACHE_SIZE must be a number of bytes, or 0 for no cache, and is {text!r}.")
    return int(text)


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def _read(path: Path, most_bytes: int) -> Any:
    if not path.is_file() or path.stat().st_size > most_bytes:
        raise FileNotFoundError(path)
    content, length = path.read_bytes(), hashlib.sha256().digest_size
    if content[:length] != _checksum(path, content[length:]):
        raise ValueError(f"{path} is damaged.")
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(path)
    return json.loads(zlib.decompress(content[length:]))


def _write(path: Path, value: Any, share: int) -> None:
    body = zlib.compress(json.dumps(value).encode(), level=1)
    content = _checksum(path, body) + body
    if len(content) > share:
        return
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    _evict(path.parent, share - len(content))
    replace_file(path, content)


def _evict(folder: Path, room: int) -> None:
    """Keeps the most recently used entries that fit."""
    entries = []
    for path in folder.iterdir():
        if _OWN_FILE.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process is at work too.
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)
