"""The `ctx` that a kernel's body receives."""

from typing import Any

from mgpu.lang.trace import launch_shape


class LaunchContext:
    """A kernel's handle on its launch."""

    def __init__(self, module: Any, profiler: Any = None) -> None:
        self.module = module
        self.profiler = profiler
        self.cluster_size = launch_shape().cluster
