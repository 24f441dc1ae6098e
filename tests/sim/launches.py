"""A launch of PTX that can run in the simulator and, through the CUDA driver, on a GPU."""

import ctypes
import dataclasses
import functools

import numpy as np
import pytest

from mgpu.sim import TensorMap, run_ptx


@dataclasses.dataclass
class Launch:
    ptx: str
    args: list
    entry: str = "main"
    grid: tuple = (1,)
    block: tuple = (32,)
    smem_bytes: int = 0

    def _copied_args(self):
        def copy(arg):
            if isinstance(arg, TensorMap):
                return dataclasses.replace(arg, array=arg.array.copy())
            return arg.copy() if isinstance(arg, np.ndarray) else arg

        return [copy(arg) for arg in self.args]

    def simulate(self, **options):
        shape = {"grid": self.grid, "block": self.block, "smem_bytes": self.smem_bytes}
        return run_ptx(self.ptx, self.entry, args=self._copied_args(), **shape, **options)

    def outputs(self, **options):
        """The arrays after a simulation that must be clean."""
        report = self.simulate(**options)
        assert not report.findings, str(report)
        return report.outputs

    def outputs_on_gpu(self):
        call = driver()
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        call("cuModuleLoadData", ctypes.byref(module), self.ptx.encode())
        call("cuModuleGetFunction", ctypes.byref(function), module, self.entry.encode())
        call("cuFuncSetAttribute", function, 8, self.smem_bytes)  # The most dynamic shared memory.
        copies = []
        values = [_upload(arg, copies) for arg in self._copied_args()]
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        shape = [*(*self.grid, 1, 1)[:3], *(*self.block, 1, 1)[:3], self.smem_bytes]
        call("cuLaunchKernel", function, *shape, None, pointers, None)
        for array, address in copies:
            call("cuMemcpyDtoH_v2", ctypes.c_void_p(array.ctypes.data), address, ctypes.c_size_t(array.nbytes))
            call("cuMemFree_v2", address)
        call("cuModuleUnload", module)
        return [array for array, _ in copies]


@functools.cache
def driver():
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        pytest.skip("needs a GPU")

    def call(name, *args):
        status = getattr(library, name)(*args)
        assert status == 0, f"{name} returned {status}"

    major, context = ctypes.c_int(), ctypes.c_void_p()
    if library.cuInit(0) or library.cuDeviceGetAttribute(ctypes.byref(major), 75, 0) or major.value != 9:
        pytest.skip("needs a Hopper GPU")
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    return call


def _upload(arg, copies):
    """Returns an array that holds the parameter's value."""
    array = arg.array if isinstance(arg, TensorMap) else arg
    if not isinstance(array, np.ndarray):
        return np.array(np.uint64(0) if arg is None else arg)
    call, address = driver(), ctypes.c_uint64()
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(array.nbytes))
    call("cuMemcpyHtoD_v2", address, ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))
    copies.append((array, address))
    if array is arg:
        return np.array(address.value, np.uint64)
    space = np.zeros(192, np.uint8)
    encoded = space[-space.ctypes.data % 64 :][:128]
    types = ["uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64", "bfloat16"]
    wide, narrow = ctypes.c_uint64 * array.ndim, ctypes.c_uint32 * array.ndim
    extents = wide(*array.shape[::-1]), wide(*array.strides[-2::-1]) if array.ndim > 1 else wide()
    box = narrow(*arg.box[::-1]), narrow(*(arg.element_strides or [1] * array.ndim)[::-1])
    modes = 0, [0, 32, 64, 128].index(arg.swizzle), 0, int(arg.nan_fill)
    start = ctypes.c_void_p(encoded.ctypes.data), types.index(array.dtype.name), array.ndim, address
    call("cuTensorMapEncodeTiled", *start, *extents, *box, *modes)
    return encoded
