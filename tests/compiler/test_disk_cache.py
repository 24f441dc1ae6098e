import os
import shlex
import subprocess
import sys

import pytest

from mgpu.compiler import assembler, codegen, disk_cache, toolchain
from mgpu.compiler.translate import Translation
from mgpu.ir.targets import TARGETS

# Compiles and runs kernels. A process told to die does so once it has written half of its second entry.
SESSION = """
import os, sys, jax, numpy as np, mgpu
from mgpu.compiler import codegen

if "no-llvm" in sys.argv:
    codegen.llvm.parse_assembly = None
if "die" in sys.argv:
    def die(partial, path):
        os.truncate(partial, os.path.getsize(partial) // 2)
        os.kill(os.getpid(), 9)

    def survive_once(partial, path, replace=os.replace):
        replace(partial, path)
        os.replace = die

    os.replace = survive_once

x = np.arange(128, dtype=np.float32)
for scale in range(int(sys.argv[1])):
    body = lambda ctx, x, out, _: (mgpu.FragmentedArray.load_strided(x).sin() * float(scale)).store_untiled(out)
    kernel = mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), x, x, ())
    np.testing.assert_allclose(kernel(x), np.sin(x) * scale, atol=1e-5)
    assert mgpu.compile(kernel, x)[0].cubin.startswith(b"\\x7fELF")
"""


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("MGPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MGPU_CACHE_SIZE", raising=False)
    return tmp_path / "cache"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def session(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen([sys.executable, "-c", SESSION, *map(str, arguments)], env=environment)


@pytest.mark.parametrize("racers", [2, pytest.param(8, marks=pytest.mark.exhaustive)])
def test_after_racing_and_killed_writers_a_fresh_process_runs_no_compiler(folder, monkeypatch, tmp_path, racers):
    ptxas, log = tmp_path / "ptxas", tmp_path / "log"
    real = toolchain.find_program("ptxas")
    ptxas.write_text(f'#!/bin/sh\necho >> {shlex.quote(str(log))}\nexec {shlex.quote(str(real))} "$@"\n')
    ptxas.chmod(0o755)
    monkeypatch.setenv("MGPU_PTXAS", str(ptxas))
    kernels = 3 * racers
    processes = [session(10_000, "die") if i % 2 else session(kernels) for i in range(racers)]
    assert [process.wait() for process in processes] == [0, -9] * (racers // 2)
    assert any(path.suffix == ".part" for path in files(folder))
    log.unlink()
    assert session(kernels, "no-llvm").wait() == 0 and not log.exists()


@pytest.mark.parametrize(
    "damage", [lambda own, _: b"", lambda own, _: own[:-1], lambda own, _: own[:40] + b"?" + own[41:], lambda _, x: x]
)
def test_a_damaged_or_misplaced_entry_is_rebuilt(folder, damage):
    disk_cache.cached(["a"], lambda: "first")
    (path,) = files(folder)
    disk_cache.cached(["b"], lambda: "other")
    (other,) = set(files(folder)) - {path}
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    assert [disk_cache.cached(["a"], lambda word=word: word) for word in ("again", "unused")] == ["again"] * 2


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("A file is in the way.")
    assert [disk_cache.cached(["a"], lambda number=number: number) for number in (1, 2)] == [1, 2]


def test_a_full_or_read_only_disk_still_serves(folder, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    disk_cache.cached(["a"], lambda: 1)
    monkeypatch.setattr(os, "replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    assert (disk_cache.cached(["a"], lambda: 2), disk_cache.cached(["b"], lambda: 3)) == (1, 3)
    assert len(files(folder)) == 1


def test_size_is_bounded_and_only_unused_entries_go(folder, monkeypatch):
    monkeypatch.setenv("MGPU_CACHE_SIZE", "64000")
    foreign = folder / "0" / "notes.txt"
    foreign.parent.mkdir(parents=True)
    foreign.touch()
    for number in range(300):
        disk_cache.cached([str(number)], lambda: os.urandom(500).hex())
        assert disk_cache.cached(["often used"], lambda number=number: number) == 0
    assert 40_000 < sum(path.stat().st_size for path in files(folder)) <= 64_000 and foreign.exists()


def test_size_zero_turns_it_off_and_nonsense_is_refused(folder, monkeypatch):
    monkeypatch.setenv("MGPU_CACHE_SIZE", "0")
    assert disk_cache.cached(["a"], lambda: 1) == 1 and not folder.exists()
    monkeypatch.setenv("MGPU_CACHE_SIZE", "1 GB")
    with pytest.raises(ValueError, match="MGPU_CACHE_SIZE must be a number of bytes"):
        disk_cache.cached(["a"], lambda: 1)


def test_each_input_of_a_stage_is_in_its_key(folder, monkeypatch, tmp_path):
    runs = []
    monkeypatch.setattr(codegen, "_run_llvm", lambda *_: runs.append("llvm") or ("", ""))
    monkeypatch.setattr(assembler, "_run_ptxas", lambda *_: runs.append("ptxas") or ("", ""))

    def stages_run(text="code", target="sm_90a"):
        runs.clear()
        codegen.generate_ptx(Translation(text, ("__nv_sinf",), 0, None), TARGETS[target])
        assembler.assemble(text, TARGETS[target])
        return runs

    assert stages_run() == stages_run("other") == stages_run(target="sm_80") == ["llvm", "ptxas"]
    libdevice = tmp_path / "libdevice"
    libdevice.write_bytes(toolchain.find_libdevice().read_bytes())
    monkeypatch.setenv("MGPU_LIBDEVICE", str(libdevice))
    assert stages_run() == []
    libdevice.write_bytes(b"another release")
    assert stages_run() == ["llvm"]
    for module, name, value, stage in [
        (codegen, "_SOURCE", "edited", "llvm"),
        (codegen.llvmlite, "__version__", "0.51", "llvm"),
        (assembler, "_SOURCE", "edited", "ptxas"),
        (toolchain, "version", lambda _: "release 99.9", "ptxas"),
    ]:
        monkeypatch.setattr(module, name, value)
        assert stages_run() == [stage]
