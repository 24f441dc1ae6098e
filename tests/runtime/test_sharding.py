"""JAX fixes its devices as it starts, so these run in processes of their own."""

import os
import pathlib
import subprocess
import sys

import pytest

HERE = pathlib.Path(__file__).parent


def start(devices, *arguments):
    paths = os.pathsep.join([str(HERE), *sys.path])
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": paths}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment)


@pytest.mark.parametrize("cases", sorted(HERE.glob("eight_devices/*_cases.py")), ids=lambda path: path.stem)
def test_on_eight_devices(cases):
    assert start(8, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases).wait() == 0
