"""Drives the GPU's handler against fake_cuda.cc. It needs a process of its own, where that is libcuda."""

import ctypes
import gc
import os
import sys

import jax
import numpy as np

import mgpu
from mgpu.runtime import activity, native

fake, launch = ctypes.CDLL(sys.argv[1]), native.library("launch")
ctypes.c_void_p.in_dll(fake, "execute_stage").value = ctypes.cast(launch.mgpu_launch_execute, ctypes.c_void_p).value
jax.devices()
jax.ffi.register_ffi_type("state", native.gpu_state_type(), "cpu")
stages = {"instantiate": launch.mgpu_launch_instantiate, "execute": fake.run_on_a_stream}
jax.ffi.register_ffi_target("on_fake_gpu", {name: jax.ffi.pycapsule(f) for name, f in stages.items()}, "cpu")

X = np.full((64, 32), 7, np.float32)


def body(ctx, x, out, scratch):
    tile, barrier, _ = scratch
    ctx.async_copy(src_ref=x, dst_ref=tile, gmem_slice=mgpu.ds(0, 8), swizzle=128, barrier=barrier)
    barrier.wait()


def twice(target):
    scratch = (jax.ShapeDtypeStruct((8, 32), X.dtype), mgpu.Barrier(1), mgpu.Workspace((5,), np.int32))
    with mgpu.target(target):
        function = mgpu.as_gpu_kernel(body, (32, 1, 1), (128, 1, 1), X, X, scratch, cluster=(16, 1, 1), uses_pdl=True)
        kernel = function.trace(X).jaxpr.eqns[0].params["kernel"]
    call = jax.ffi.ffi_call("on_fake_gpu", [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in kernel.results])
    code = kernel.call_attributes("cuda")
    return jax.jit(lambda x: call(call(x, **code)[0], **code)[0])


def report(*words):
    """Writes a line at once, since the driver writes its own from other threads."""
    os.write(sys.stdout.fileno(), f"{' '.join(map(str, words))}\n".encode())


report("result", np.asarray(twice("sm_90a")(X))[0, 0])
jax.clear_caches()
gc.collect()
try:
    np.asarray(twice("sm_100a")(X))
except jax.errors.JaxRuntimeError as error:
    report("error", str(error).splitlines()[0])
activity._find_cupti = lambda: sys.argv[1]
with activity.recording(detach=True) as collect:
    report("timed", collect())
