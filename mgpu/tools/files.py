"""The files that a command is given: checked before its work starts, and written whole or not at all."""

import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from mgpu.compiler.whole_files import replace_file
from mgpu.tools import spelling

_PROGRAM_SUFFIXES = (".py", ".ipynb")


def _file_path(text: str) -> pathlib.Path:
    path = pathlib.Path(os.path.expanduser(text))
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file in it.")
    return path


def input_path(text: str) -> pathlib.Path:
    """Returns the path of an existing file, or refuses it with the nearest name in its folder."""
    path = _file_path(text)
    if not path.exists():
        # A shared suffix would make any two short names look alike, so stems are compared.
        others = (file for file in path.parent.glob("*") if file.is_file())
        neighbours = {x.stem: x for x in others if x.suffix == (path.suffix or ".py") or x.stem == path.stem}
        nearest = spelling.nearest(path.stem, neighbours)
        raise ValueError(f"There is no file {path}." + (f" Did you mean {neighbours[nearest]}?" if nearest else ""))
    return path


def output_path(text: str, suffixes: Sequence[str] = ()) -> pathlib.Path:
    """Returns a path that can be written, and that ends in one of the suffixes if any are given."""
    path = _file_path(text)
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"The name of {path} must end in {spelling.listed(suffixes, 'or')}.")
    if path.suffix.lower() in _PROGRAM_SUFFIXES:
        raise ValueError(f"{path} would be overwritten, and is named like a program. Choose another name.")
    if not path.parent.is_dir():
        raise ValueError(f"{path} cannot be written, as there is no folder {path.parent}.")
    # A file is replaced by a new one beside it, so its folder counts too.
    changed = [path] if _is_device(path) else [path, pathlib.Path(os.path.realpath(path)).parent]
    if not all(os.access(each, os.W_OK) for each in changed if os.path.exists(each)):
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
