import contextlib
import dataclasses

import jax.numpy as jnp
import pytest

from mgpu.runtime import activity, devices
from mgpu.tools import bench, cli
from mgpu.tools.workloads import WORKLOADS


def test_demo(capsys):
    assert cli.main(["demo"]) == 0
    out = capsys.readouterr().out
    assert "HGMMA" in out and "0 bytes spilled" in out


def test_bench_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setattr(devices, "gpu_in_use", lambda: None)
    assert cli.main(["bench", "matmul", "--shape", "256", "128x256x64"]) == 1
    assert "need a GPU" in capsys.readouterr().err


@pytest.mark.parametrize("shape", ["4x4", "0", "big"])
def test_bad_shape(capsys, shape):
    with pytest.raises(SystemExit):
        cli.main(["bench", "matmul", "--shape", shape])
    assert shape in capsys.readouterr().err


def compare(monkeypatch, peer_kernel, ours=jnp.matmul):
    """Runs the comparison against a recorder in which mgpu's side takes 1 ms a call and the peer's 3."""
    spans = []

    def collect():
        finished, spans[:] = spans[:], []
        return finished

    def recorded(function, span):
        return lambda *arguments: spans.append(span) or function(*arguments)

    monkeypatch.setattr(activity, "recording", lambda detach: contextlib.nullcontext(collect))
    case = WORKLOADS["matmul"].build((8, 8, 8), "bfloat16")
    case = dataclasses.replace(case, ours=recorded(ours, ("ours", 1.0)), peer=recorded(jnp.matmul, (peer_kernel, 3.0)))
    return bench.compare(WORKLOADS["matmul"], case, rounds=3)


def test_each_side_gets_its_own_times(monkeypatch):
    assert compare(monkeypatch, "nvjet_tst_128x256").speedups == [3, 3, 3]


def test_a_peer_that_is_not_cublas_is_refused(monkeypatch):
    with pytest.raises(bench.BenchmarkError, match="did not call cuBLAS"):
        compare(monkeypatch, "gemm_fusion_dot")


def test_a_wrong_result_is_not_timed(monkeypatch):
    with pytest.raises(bench.BenchmarkError, match="wrong result"):
        compare(monkeypatch, "nvjet", ours=jnp.add)
