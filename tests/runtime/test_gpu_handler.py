"""What the GPU's handler asks of the driver, checked without a GPU."""

import os
import pathlib
import subprocess
import sys

import jax
import pytest

HERE = pathlib.Path(__file__).parent


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-isystem", jax.ffi.include_dir()]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, HERE / "fake_cuda.cc", "-o", library], check=True)
    command = [sys.executable, HERE / "fake_gpu_session.py", library]
    return subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, text=True).splitlines()


def test_one_module_serves_both_calls(calls):
    assert calls[2:4] == ["load ELF", "function mgpu_body"] and calls.count("load ELF") == 1
    assert calls[4].startswith("attribute 8=") and calls[5] == "attribute 14=1"


def test_each_launch_zeroes_its_workspace_and_maps_its_own_input(calls):
    launch = [
        "memset 0 20",
        "map aligned=1 rank=2 dims=32,64 stride=128 box=32,8 swizzle=3",
        "launch grid=32 block=128 bound=1 early=1",
    ]
    assert calls[:2] + calls[6:10] == launch * 2 and "result 7.0" in calls


def test_the_module_goes_with_its_executable(calls):
    assert calls.count("unload") == 1 and calls.index("unload") < len(calls) - 2


def test_the_wrong_gpu_is_named(calls):
    assert "built for sm_100, and this GPU is sm_90" in calls[-2]


def test_activity_records(calls):
    assert calls[-1] == "timed [('some_kernel', 2.5)]"
