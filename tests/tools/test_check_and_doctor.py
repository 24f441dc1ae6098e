import re
import subprocess
import sys

import pytest

from mgpu.runtime import devices

REVERSE = """
    def reverse(x, *, fenced=True):
        def body(ctx, x, out, shared):
            thread = mgpu.thread_idx()
            mgpu.memref_store(mgpu.memref_load(x, thread), shared, thread)
            if fenced:
                mgpu.block_barrier()
            mgpu.memref_store(mgpu.memref_load(shared, 127 - thread), out, thread)
        return mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), x, x, x)(x)

    def gather(table, rows):
        def body(ctx, table, rows, out, _):
            thread = mgpu.thread_idx()
            mgpu.memref_store(mgpu.memref_load(table, mgpu.memref_load(rows, thread)), out, thread)
        return mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), (table, rows), rows, ())(table, rows)

    if __name__ == "__main__":
        print("starting")
        with mgpu.target("sm_86"): gather(np.zeros(4, np.int32), np.full(128, 4, np.int32))
        raise AssertionError("The script goes no further than its first call.")
"""


def test_check_fails_on_a_finding(command, write):
    subject = write(REVERSE) + ":reverse"
    status, out, _ = command("check", subject, "--args", "f32:128", "--target", "sm_80")
    assert (status, out) == (0, "reverse(float32[128]) on sm_80: 1 kernel, 2 schedules\nNo findings.\n")
    status, out, _ = command("check", subject, "--args", "f32:128", "fenced=false")
    assert status == 1 and "[race]" in out and "k.py:5" in out and "k.py:8" in out


def test_check_takes_the_scripts_own_inputs_or_draws_some(command, write):
    subject = write(REVERSE) + ":gather"
    status, out, error = command("check", subject)
    assert status == 1 and "on sm_86" in out and "k.py:14" in out and error == "starting\n"
    assert command("check", subject, "--args", "i32:4", "i32:128", "--max-int", 3)[0] == 0
    assert command("check", subject, "--args", "i32:4", "i32:128", "--max-int", 4)[0] == 1


def test_a_healthy_doctor(command):
    status, out, _ = command("doctor")
    assert status == 0 and re.search(r"ok +ptxas +1\d\.\d", out) and re.search("ok +trial", out)


@pytest.mark.parametrize(
    "variable, row",
    [("MGPU_PTXAS", "ptxas .*pip install"), ("MGPU_TARGET", "target .*sm_90a"), ("MGPU_CACHE_SIZE", "cache .*bytes")],
)
def test_the_doctor_names_what_is_broken(command, monkeypatch, variable, row):
    monkeypatch.setenv(variable, "nonsense")
    status, out, _ = command("doctor")
    assert status == 1 and re.search(f"PROBLEM +{row}", out) and f"{variable}=nonsense" in out


def test_the_doctor_knows_a_driver_that_jax_cannot_use(command, monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '| Driver Version: 570.86.15    CUDA Version: 12.8 |'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(devices, "gpu_in_use", lambda: None)
    for variable in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)
    assert re.search(r"PROBLEM +GPU +driver 570.86.15 .*jax\[cuda12\]", command("doctor")[1])


def test_drawing_libraries_load_only_when_they_draw():
    program = "import sys, mgpu.tools.cli; assert not {'matplotlib', 'PIL', 'rich'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("guard", ["True", '__name__ == "__main__"'])
def test_a_body_stands_for_its_kernel_and_its_helpers_are_refused(command, write, guard):
    subject = write(f"""
        import functools
        from mgpu import as_gpu_kernel
        def helper(x): return mgpu.FragmentedArray.load_strided(x)
        def body(factor, ctx, x, out, scratch): (helper(x) * factor).store_untiled(out)
        if {guard}:
            x = np.zeros(256, np.float32)
            (lambda: as_gpu_kernel(functools.partial(body, 2.0), (1, 1, 1), (128, 1, 1), x, x, ()))()
    """)
    assert command("check", subject)[1].startswith("body(float32[256]) on ")
    status, _, error = command("check", subject + ":helper")
    assert status == 1 and ("needs arguments" if guard == "True" else "is called inside a kernel") in error
