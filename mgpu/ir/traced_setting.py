"""Values that hold only inside a block, such as while a kernel's body is being traced."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[_Value], value: _Value) -> Iterator[None]:
    """Gives a context variable a value inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class TracedSetting(Generic[_Value]):
    """Each thread has its own value. Reading it outside a body is an error."""

    def __init__(self, name: str) -> None:
        self._variable: contextvars.ContextVar[_Value] = contextvars.ContextVar(name)

    def set_to(self, value: _Value) -> contextlib.AbstractContextManager[None]:
        """Holds `value` inside the block."""
        return holding(self._variable, value)

    def is_set(self) -> bool:
        """Returns whether a kernel is being traced."""
        return self._variable in contextvars.copy_context()

    def get(self) -> _Value:
        """Returns the value for the kernel being traced."""
        try:
            return self._variable.get()
        except LookupError:
            raise RuntimeError("This builds kernel code, so call it in a body given to mgpu.as_gpu_kernel.") from None
