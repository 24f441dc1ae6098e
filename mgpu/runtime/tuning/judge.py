"""Verdicts on programs, from a child process that is replaced whenever one of them ends or spoils it."""

from collections.abc import Sequence
from typing import Any

from mgpu.runtime.tuning.call import Call
from mgpu.runtime.tuning.child import Child, Hung
from mgpu.runtime.tuning.results import Trial


class Judge:
    """Compares programs with a reference, and times them if there is a GPU."""

    def __init__(self, call: Call, timeout: float, tolerance: float | None) -> None:
        self._call, self._timeout, self._tolerance = call, timeout, tolerance
        self._child: Child | None = Child(call, timeout)
        self._is_prepared = False

    def expect(self, inputs: Sequence[Any], reference: bytes) -> None:
        """Sets the inputs, and the program whose results are right."""
        self._preparation = inputs, reference, self._tolerance

    def try_out(self, config: Any, program: bytes) -> Trial:
        """Runs a program."""
        child = self._prepared_child()
        try:
            if difference := child.ask("check", program):
                return Trial(config, "wrong", reason=difference)
            return Trial(config, "ok", child.ask("time", program) if self._call.gpu else None)
        except RuntimeError as error:
            if self._call.gpu or not child.is_alive:  # After a fault, a GPU refuses all work from that process.
                self.close()
            return Trial(config, "hung" if isinstance(error, Hung) else "failed", reason=str(error))

    def close(self) -> None:
        """Ends the process."""
        if self._child:
            self._child.close()
        self._child, self._is_prepared = None, False

    def _prepared_child(self) -> Child:
        self._child = self._child or Child(self._call, self._timeout)
        if not self._is_prepared:
            try:
                self._child.ask("prepare", *self._preparation)
            except RuntimeError as error:
                advice = (
                    "\nIt runs in a second process, which needs a share of the GPU. If JAX holds too much of its "
                    "memory, lower XLA_PYTHON_CLIENT_MEM_FRACTION."
                )
                message = f"autotune cannot run the reference. {error}{advice if self._call.gpu else ''}"
                raise RuntimeError(message) from None
            self._is_prepared = True
        return self._child
