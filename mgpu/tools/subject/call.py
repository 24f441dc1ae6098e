"""A call of the user's function, put together from the command line."""

import argparse
import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeVar

import jax
import numpy as np

import mgpu
from mgpu.runtime import devices
from mgpu.tools import spelling
from mgpu.tools.subject import arguments, loading, names, script
from mgpu.tools.subject.script import Use

_Kernel = TypeVar("_Kernel")


@dataclasses.dataclass(frozen=True)
class Call:
    """`function(*arrays)` makes the call. An array may be a ShapeDtypeStruct."""

    name: str
    function: Callable[..., Any]
    arrays: list[Any]

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Reports a failure inside the block as one of this call."""
        return loading.users_code(f"Calling {self}")

    def inputs(self, options: argparse.Namespace) -> list[Any]:
        """Returns arrays to run on: the script's own where it gave some, and otherwise random ones."""
        return arguments.generated(self.arrays, options.seed, options.max_int)

    def require_kernels(self, count: int) -> None:
        """Refuses a call that reached no kernel."""
        if not count:
            raise ValueError(f"{self} calls no mgpu kernel. If it returns one, give that a name and name it here.")

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{x.dtype}{list(x.shape)}' for x in self.arrays)})"


def add_arguments(parser: argparse.ArgumentParser, runs: bool) -> None:
    """Adds what names a call, and for a command that `runs` it, what chooses its inputs."""
    parser.add_argument(
        "subject", metavar="FILE.py:NAME", help="a kernel, its body, or a JAX function that calls kernels"
    )
    parser.add_argument(
        "--args",
        type=arguments.parse,
        nargs="+",
        action="extend",
        metavar="ARG",
        help="arrays and keywords, as in bf16:64x32 i32:64 axis=1 (default: a kernel's own shapes, "
        "or those of the first call in the file's __main__ block)",
    )
    parser.add_argument("--target", type=spelling.gpu, help="such as sm_90a, h20 or sm_90a:16 (default: the GPU's)")
    if runs:
        parser.add_argument("--seed", type=spelling.count, default=0, help="of the random inputs (default: 0)")
        text = "the largest random integer; they may be indices (default: 1)"
        parser.add_argument("--max-int", type=spelling.count, default=1, metavar="N", help=text)


def add_kernel_option(parser: argparse.ArgumentParser) -> None:
    """Adds the choice among a call's kernels."""
    parser.add_argument("--kernel", type=spelling.positive, metavar="N", help="only the call's Nth kernel, from 1")


def chosen_kernels(kernels: Sequence[_Kernel], options: argparse.Namespace) -> Sequence[_Kernel]:
    """Returns the kernel that `--kernel` names, or all."""
    if options.kernel and options.kernel > len(kernels):
        raise ValueError(f"There is no kernel {options.kernel}: this call has {len(kernels)}.")
    return kernels[options.kernel - 1 : options.kernel] if options.kernel else kernels


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return True
    return False


def _use(
    options: argparse.Namespace, module: ModuleType, name: str, function: Callable[..., Any], kernels: script.Kernels
) -> Use:
    if names.is_body(function):
        if options.args:
            raise ValueError(f"{name} is a kernel's body, whose shapes as_gpu_kernel sets. Leave --args out.")
        return kernels.of(module, name, function)
    if given := options.args:
        return Use.now(function, [x for key, x in given if not key], {key: x for key, x in given if key})
    if hasattr(function, "argument_shapes"):
        return Use.now(function, function.argument_shapes, {})
    if first := script.first_call(module, name, function):
        return first
    if _needs_arguments(function):
        raise ValueError(f"{name} needs arguments. Give them, as in `--args bf16:256x128 bf16:128x64 axis=1`.")
    return Use.now(function, (), {})


def _call(name: str, use: Use) -> Call:
    leaves, tree = jax.tree.flatten((use.args, use.kwargs))
    # A script may make its first call under jit or grad, and so with tracers.
    leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.core.Tracer) else x for x in leaves]
    is_array = [isinstance(x, (jax.Array, np.ndarray, jax.ShapeDtypeStruct)) for x in leaves]

    def function(*arrays: jax.Array) -> Any:
        unused = iter(arrays)
        args, kwargs = jax.tree.unflatten(tree, [next(unused) if is_array[i] else x for i, x in enumerate(leaves)])
        return use.function(*args, **kwargs)

    return Call(name, function, [x for i, x in enumerate(leaves) if is_array[i]])


@contextlib.contextmanager
def opened(options: argparse.Namespace) -> Iterator[Call]:
    """Yields the call that the options name, with their target in force, or else the one that the script had."""
    kernels = script.Kernels()
    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.target(options.target or devices.current_name()))
        # A script may call its kernels while it is imported, and another module may be the one that imports Pallas.
        if is_early := loading.mentions(options.subject, b"pallas"):
            stack.enter_context(mgpu.pallas.install())
        with kernels.watching():
            module, where, name = stack.enter_context(loading.imported(options.subject))
        if not is_early and {"jax.experimental.pallas", "jax.pallas"} & sys.modules.keys():
            stack.enter_context(mgpu.pallas.install())
        name, function = names.look_up(module, where, name)
        use = _use(options, module, name, function, kernels)
        stack.enter_context(devices.target(options.target or use.target))
        yield _call(name, use)
