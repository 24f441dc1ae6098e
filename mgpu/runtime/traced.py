"""A kernel's traces and compilations, one for each target that it has been used on."""

import contextlib
import threading

import numpy as np

from mgpu.compiler.pipeline import CompiledKernel
from mgpu.dialect.pipeline import trace
from mgpu.ir.program import Program
from mgpu.ir.targets import Target
from mgpu.lang.kernel import KernelSpec
from mgpu.runtime.payload import Buffer, Role


class TracedKernel:
    """A kernel, traced for one target. It is the parameter of the JAX primitive."""

    def __init__(self, spec: KernelSpec, program: Program) -> None:
        self.program = program
        groups = ((Role.INPUT, spec.inputs), (Role.IN_OUT, spec.inouts), (Role.OUTPUT, spec.outputs))
        self.buffers = [Buffer(role, s.shape, np.dtype(s.dtype)) for role, group in groups for s in group.shapes]
        self.buffers += [
            Buffer(Role.ZEROED_WORKSPACE if workspace.zeroed else Role.WORKSPACE, workspace.shape, workspace.dtype)
            for workspace in program.workspaces
        ]
        self._compiled: CompiledKernel | None = None

    def __repr__(self) -> str:
        return f"{self.program.entry}[{self.program.target.name}]"

    @property
    def results(self) -> list[Buffer]:
        """The buffers that the custom call returns: in-outs, outputs, then workspaces."""
        return [buffer for buffer in self.buffers if buffer.role != Role.INPUT]

    def compiled(self) -> CompiledKernel:
        """Compiles the kernel, on the first call."""
        if self._compiled is None:
            self._compiled = CompiledKernel(self.program)
        return self._compiled


class Traces:
    """Runs a body once for each target."""

    def __init__(self, spec: KernelSpec) -> None:
        self._spec = spec
        self._by_target: dict[Target, TracedKernel] = {}
        self._lock = threading.Lock()

    def get(self, target: Target) -> TracedKernel:
        """Returns the kernel for a target."""
        with self._lock:
            if target not in self._by_target:
                # The body may have captured types of the MLIR context that it first ran in.
                first = next(iter(self._by_target.values()), None)
                with first.program.module.context if first else contextlib.nullcontext():
                    self._by_target[target] = TracedKernel(self._spec, trace(self._spec, target))
            return self._by_target[target]
