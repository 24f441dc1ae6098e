import pytest

import mgpu
from mgpu.compiler import toolchain


def fake_ptxas(root, release):
    path = root / "bin" / "ptxas"
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    for variable in ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "MGPU_PTXAS", "MGPU_LIBDEVICE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "old" / "bin"))
    monkeypatch.setattr(toolchain, "wheel_folders", lambda: [tmp_path / "nvidia"])
    monkeypatch.setattr(toolchain, "_DEFAULT_HOME", tmp_path / "default")
    return tmp_path


@pytest.mark.parametrize("place", ["nvidia/cuda_nvcc", "nvidia/cu13", "default", "my home"])
def test_old_ptxas_on_the_path_is_passed_over(bare_machine, monkeypatch, place):
    monkeypatch.setenv("CUDA_HOME", str(bare_machine / "my home"))
    fake_ptxas(bare_machine / "old", "11.8")
    usable = fake_ptxas(bare_machine / place, "13.0")
    assert toolchain.find_program("ptxas") == usable


def test_only_an_old_ptxas(bare_machine):
    fake_ptxas(bare_machine / "old", "12.4")
    with pytest.raises(
        mgpu.ToolchainError, match=r"12\.9 or newer, and found 12\.4 at .*pip install 'nvidia-cuda-nvcc"
    ):
        toolchain.find_program("ptxas")


def test_nothing_installed(bare_machine):
    with pytest.raises(mgpu.ToolchainError, match=r"found none.*pip install nvidia-cuda-nvdisasm"):
        toolchain.find_program("nvdisasm")
    with pytest.raises(mgpu.ToolchainError, match=r"libdevice.*MGPU_LIBDEVICE"):
        toolchain.find_libdevice()


def test_the_users_choice_is_never_replaced(bare_machine, monkeypatch):
    fake_ptxas(bare_machine / "default", "13.0")
    monkeypatch.setenv("MGPU_PTXAS", str(bare_machine / "typo"))
    with pytest.raises(mgpu.ToolchainError, match=r"typo, which does not run.*unset MGPU_PTXAS"):
        toolchain.find_program("ptxas")
