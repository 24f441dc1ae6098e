"""Importing the file or module in `file.py:name`."""

import codecs
import contextlib
import importlib
import os
import pathlib
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator

from mgpu.ir import locations
from mgpu.tools import files

_MODULE_NAME = "mgpu_subject"  # The file's own name might hide a real module.
_LIBRARIES = ("<frozen", *(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib")))


def _failure(error: BaseException) -> str:
    """Returns the user's line and the cause, in one line unless the error is mgpu's own."""
    if hasattr(error, "source_line"):  # It has its line, and keeps its lists and examples.
        return str(error)
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    own = ((frame, number) for frame, number in frames if not frame.f_code.co_filename.startswith(_LIBRARIES))
    line, text = locations.innermost_user_line(own), " ".join(str(error).split())
    if isinstance(error, SyntaxError) and error.filename:
        line, text = locations.SourceLine(error.filename, error.lineno or 1), error.msg
    return ": ".join(str(part) for part in (line, type(error).__name__, text) if part)


@contextlib.contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Runs the user's code with its prints on stderr, and makes any failure one error that names its line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise RuntimeError(f"{doing} failed: {_failure(error)}") from error


def _split(text: str) -> tuple[str, str]:
    where, colon, name = text.strip().rpartition(":")
    if not colon or pathlib.Path(text).exists():
        return text, ""
    return where.removesuffix(":"), name.strip().removesuffix("()")  # pytest's `file.py::name` too.


def _is_module_name(where: str) -> bool:
    is_dotted = all(part.isidentifier() for part in where.split(".")) and not where.lower().endswith(".py")
    return is_dotted and not pathlib.Path(where).is_file()


def read_source(path: pathlib.Path) -> bytes:
    """Returns a Python file, for the interpreter to decode."""
    content = path.read_bytes()
    if path.suffix == ".ipynb":
        raise ValueError(f"{path} is a notebook. Save its code as a .py file, or call mgpu.compile in a cell.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(f"{path} is in UTF-16, which Python does not read. Save it as UTF-8.")
    if b"\0" in content:
        raise ValueError(f"{path} is not a Python file.")
    return content


def mentions(text: str, word: bytes) -> bool:
    """Returns whether the file in `file.py:name` exists and holds a word."""
    path = pathlib.Path(os.path.expanduser(_split(text)[0]))
    return path.is_file() and word in path.read_bytes()


def _import_file(path: pathlib.Path) -> types.ModuleType:
    """Imports a file as `python file.py` would find its neighbours, or else as part of its package."""
    source, folder, package = read_source(path), path.resolve().parent, list[str]()
    sys.path.insert(0, str(folder))
    while (folder / "__init__.py").is_file():
        package.insert(0, folder.name)
        folder = folder.parent
    if package:
        sys.path[0:1] = [str(folder)]
        sys.path.append(str(path.resolve().parent))
    module = types.ModuleType(".".join([*package, _MODULE_NAME]))
    module.__file__, module.__package__ = str(path), ".".join(package)
    sys.modules[module.__name__], sys.argv = module, [str(path)]
    with users_code(f"Importing {path}"):
        exec(compile(source, path, "exec"), vars(module))
    return module


@contextlib.contextmanager
def imported(text: str) -> Iterator[tuple[types.ModuleType, str, str]]:
    """Imports `file.py:name` or `package.module:name`, and yields the module and the two halves of the text."""
    where, name = _split(text)
    paths, arguments = sys.path[:], sys.argv
    try:
        if _is_module_name(where):
            sys.path.insert(0, "")
            with users_code(f"Importing {where}"):
                module = importlib.import_module(where)
        else:
            module = _import_file(files.input_path(where))
        yield module, where, name
    finally:
        sys.path[:], sys.argv = paths, arguments
