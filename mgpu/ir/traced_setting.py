"""A value that holds only while a kernel's body is being traced."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class TracedSetting(Generic[_Value]):
    """Each thread has its own value. Reading it outside a body is an error."""

    def __init__(self, name: str) -> None:
        self._variable: contextvars.ContextVar[_Value] = contextvars.ContextVar(name)

    @contextlib.contextmanager
    def set_to(self, value: _Value) -> Iterator[None]:
        """Holds `value` inside the block."""
        token = self._variable.set(value)
        try:
            yield
        finally:
            self._variable.reset(token)

    def get(self) -> _Value:
        """Returns the value for the kernel being traced."""
        try:
            return self._variable.get()
        except LookupError:
            raise RuntimeError("This builds kernel code, so call it in a body given to mgpu.as_gpu_kernel.") from None
