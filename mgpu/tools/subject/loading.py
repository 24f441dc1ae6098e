"""Importing the file or module in `file.py:name`, and finding the name in it."""

import ast
import codecs
import contextlib
import dataclasses
import importlib
import inspect
import pathlib
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from mgpu.ir import locations
from mgpu.tools import files, spelling

_MODULE_NAME = "mgpu_subject"  # The file's own name might hide a real module.


@dataclasses.dataclass(frozen=True)
class Found:
    """A function, and the module that has it under `name`."""

    module: types.ModuleType
    name: str
    function: Callable[..., Any]


@contextlib.contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Runs the user's code with its prints on stderr, and makes any failure one error that names its line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        line = locations.innermost_user_line(frame for frame in frames if "<frozen" not in frame[0].f_code.co_filename)
        # mgpu's own errors keep their lists and examples.
        text = str(error) if hasattr(error, "source_line") else " ".join(str(error).split())
        if isinstance(error, SyntaxError) and error.filename:
            line, text = locations.SourceLine(error.filename, error.lineno or 1), error.msg
        place = "" if line is None or hasattr(error, "source_line") else f"{line}: "
        cause = text if hasattr(error, "source_line") else f"{type(error).__name__}: {text}".removesuffix(": ")
        raise RuntimeError(f"{doing} failed: {place}{cause}") from error


def _split(text: str) -> tuple[str, str]:
    where, colon, name = text.strip().rpartition(":")
    if not colon or pathlib.Path(text).exists():
        return text, ""
    return where.removesuffix(":"), name.strip().removesuffix("()")  # pytest's `file.py::name` too.


def _is_module_name(where: str) -> bool:
    is_dotted = all(part.isidentifier() for part in where.split(".")) and not where.lower().endswith(".py")
    return is_dotted and not pathlib.Path(where).is_file()


def _source(path: pathlib.Path) -> bytes | str:
    content = path.read_bytes()
    if path.suffix == ".ipynb":
        raise ValueError(f"{path} is a notebook. Save its code as a .py file, or call mgpu.compile in a cell.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(f"{path} is in UTF-16, which Python does not read. Save it as UTF-8.")
    if b"\0" in content:
        raise ValueError(f"{path} is not a Python file.")
    return content


def _import_file(path: pathlib.Path) -> types.ModuleType:
    """Imports a file as `python file.py` would find its neighbours, or else as part of its package."""
    source, folder, package = _source(path), path.resolve().parent, list[str]()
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


def _is_body(function: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return list(inspect.signature(function).parameters)[:1] == ["ctx"]
    return False


def _launchers(module: types.ModuleType) -> list[str]:
    """Returns the names of the module's own kernels and functions, the likeliest to launch one first."""
    public = getattr(module, "__all__", ())
    own = {
        name: value
        for name, value in vars(module).items()
        if callable(value) and not isinstance(value, type) and not name.startswith("_") and not _is_body(value)
        if name in public or hasattr(value, "argument_shapes") or getattr(value, "__module__", "") == module.__name__
    }
    return sorted(own, key=lambda name: not hasattr(own[name], "lower"))


def look_up(module: types.ModuleType, where: str, name: str) -> Found:
    """Returns a module's kernel or function. The name may be empty if there is only one."""
    names = _launchers(module)
    listed = f"It has {', '.join(names)}." if names else "It defines no kernel or function at its top level."
    if not name and len(names) != 1:
        raise ValueError(f"Name a kernel or a function, as in {where}:{(names or ['NAME'])[0]}. {listed}")
    name = name or names[0]
    value: Any = module
    for part in name.split("."):
        if not hasattr(value, part):
            meant = spelling.nearest(part, names if value is module else dir(value))
            raise ValueError(f"{where} has no {name!r}. {f'Did you mean {meant}?' if meant else listed}")
        value = getattr(value, part)
    if not callable(value):
        raise ValueError(f"{name} is of type {type(value).__name__}, and not a kernel or a function. {listed}")
    if _is_body(value):
        raise ValueError(f"{name} is a kernel's body. Name what as_gpu_kernel returns, or a function that calls it.")
    return Found(module, name, value)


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


class _Called(BaseException):
    """Stops a script at its first call of the function. It carries the arguments."""


def first_call(subject: Found) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Runs the file's `if __name__ == "__main__":` block up to its first call of the function, if it makes one."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Called(args, kwargs)

    path, names = subject.module.__file__ or "", vars(subject.module)
    if not path.endswith(".py") or subject.name not in names:
        return None
    guards = [node for node in ast.parse(_source(pathlib.Path(path))).body if isinstance(node, ast.If)]
    block = [line for node in guards if ast.unparse(node.test) == "__name__ == '__main__'" for line in node.body]
    names[subject.name] = stop
    try:
        with users_code(f"Running {path} up to its call of {subject.name}"):
            exec(compile(ast.Module(block, []), path, "exec"), names)
    except _Called as call:
        return call.args[0], call.args[1]
    finally:
        names[subject.name] = subject.function
    return None
