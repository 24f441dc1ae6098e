"""What `mgpu bench` can measure. Each family of kernels has a file, whose `WORKLOADS` become subcommands."""

from mgpu.tools.workloads import attention, matmul, reduce, rows
from mgpu.tools.workloads.case import Case, Shape, Workload

WORKLOADS: dict[str, Workload] = {
    **matmul.WORKLOADS,
    **reduce.WORKLOADS,
    **attention.WORKLOADS,
    **rows.WORKLOADS,
}

__all__ = ["WORKLOADS", "Case", "Shape", "Workload"]
