"""The files that a command is given: checked before its work starts, and written whole or not at all."""

import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from mgpu.compiler.whole_files import replace_file
from mgpu.tools import spelling


def input_path(text: str) -> pathlib.Path:
    """Returns the path of an existing file, or refuses it with the nearest name in its folder."""
    path = pathlib.Path(text).expanduser()
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file in it.")
    if not path.exists():
        neighbours = {file.name: file for file in path.parent.glob("*") if file.is_file()}
        nearest = spelling.nearest(path.name, neighbours)
        raise ValueError(f"There is no file {path}." + (f" Did you mean {neighbours[nearest]}?" if nearest else ""))
    return path


def output_path(text: str, suffixes: Sequence[str] = ()) -> pathlib.Path:
    """Returns a path that can be written, and that ends in one of the suffixes if any are given."""
    path = pathlib.Path(text).expanduser()
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file in it.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"The name of {path} must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise ValueError(f"{path} cannot be written, as there is no folder {path.parent}.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{path} cannot be written: permission is denied.")
    return path


def _is_device(path: pathlib.Path) -> bool:
    """Returns whether a path is such as /dev/stdout or a pipe, which must not be replaced."""
    return path.exists() and not path.is_file()


def write(path: pathlib.Path, content: str | bytes) -> None:
    """Replaces a file. If that fails, as on a full disk, the old one stays."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    try:
        if _is_device(path):
            path.write_bytes(data)
        else:
            replace_file(pathlib.Path(os.path.realpath(path)), data)
    except BrokenPipeError:
        raise
    except OSError as error:  # Its own message would name the partial file.
        raise OSError(f"{path} cannot be written: {error.strerror}.") from error


def read_json(path: pathlib.Path) -> Any:
    """Returns a file's JSON, which may be in UTF-8, -16 or -32, with or without a byte order mark."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}.") from None
