"""The function that `inspect`, `check` and `timeline` are pointed at, and the arguments to call it with."""

from mgpu.tools.subject.call import Call, add_arguments, add_kernel_option, chosen_kernels, opened

__all__ = ["Call", "add_arguments", "add_kernel_option", "chosen_kernels", "opened"]
