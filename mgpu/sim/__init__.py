"""Runs kernels on the CPU, and reports their hangs, races and missing fences. See docs/debugging.md."""

from mgpu.sim.checking import check
from mgpu.sim.ptx import TensorMap, run_ptx
from mgpu.sim.report import Finding, Report, Traffic

__all__ = ["Finding", "Report", "TensorMap", "Traffic", "check", "run_ptx"]
