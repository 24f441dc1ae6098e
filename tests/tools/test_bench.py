import contextlib
import dataclasses
import json
import re
import sys
import types
from xml.etree import ElementTree

import jax.numpy as jnp
import pytest
from target_runs import simulator_only

from mgpu.runtime import activity, devices
from mgpu.tools import bench, cli
from mgpu.tools.workloads import WORKLOADS


def test_demo(command):
    status, out, _ = command("demo")
    assert status == 0 and "HGMMA" in out and "0 bytes spilled" in out


@simulator_only
def test_demo_on_a_target_without_bf16(command, monkeypatch):
    monkeypatch.setenv("MGPU_TARGET", "sm_75")
    status, out, _ = command("demo")
    assert status == 0 and "in float16" in out and "HMMA" in out


def test_bench_without_a_gpu(command, monkeypatch):
    monkeypatch.setattr(devices, "gpu_in_use", lambda: None)
    status, _, error = command("bench", "matmul", "--shape", "256", "128x256x64", "--dtype", "f16")
    assert status == 1 and "need a GPU" in error


@pytest.mark.parametrize("shape", ["4x4", "0", "big"])
def test_bad_shape(command, shape):
    status, _, error = command("bench", "matmul", "--shape", shape)
    assert status == 2 and f"--shape: {shape!r} is " in error


def test_rate_is_that_of_the_median_round():
    case = WORKLOADS["matmul"].build((1000, 1000, 1000), jnp.bfloat16)
    assert bench.rate(case, [9.0, 0.5, 0.25]) == pytest.approx(4.0)


@pytest.fixture
def race(monkeypatch):
    """Runs `mgpu bench matmul` against a recorder in which mgpu's side takes 1 ms a call and the peer's 3."""

    def run(*flags, peer_kernel="nvjet_tst_128x256", ours=jnp.matmul, words=("matmul", "--shape", "8")):
        spans, workload = [], WORKLOADS["matmul"]

        def collect():
            finished, spans[:] = spans[:], []
            return finished

        def recorded(function, span):
            return lambda *arguments: spans.append(span) or function(*arguments)

        def build(*arguments, **switches):
            sides = {"ours": recorded(ours, ("ours", 1.0)), "peer": recorded(jnp.matmul, (peer_kernel, 3.0))}
            return dataclasses.replace(workload.build(*arguments, **switches), **sides)

        monkeypatch.setitem(WORKLOADS, "matmul", dataclasses.replace(workload, build=build))
        monkeypatch.setattr(devices, "gpu_in_use", lambda: types.SimpleNamespace(device_kind="<Fake> $GPU$"))
        monkeypatch.setattr(activity, "recording", lambda detach: contextlib.nullcontext(collect))
        return cli.main(["bench", *map(str, (*words, *flags)), "--rounds", "3"])

    return run


def test_saved_results_give_the_same_table_and_plot(race, tmp_path, capsys):
    saved, first, second = (tmp_path / name for name in ("a.json", "a.svg", "b.svg"))
    assert race("(8, 8, 8)", "--transpose-b", "--json", saved, "--plot", first) == 0
    table = capsys.readouterr().out
    document = json.loads(saved.read_text())
    assert (document["version"], document["flags"]) == (1, ["--transpose-b"])
    assert [(row["milliseconds"], row["peer_milliseconds"], row["ratio"]) for row in document["rows"]] == [
        ([1] * 3, [3] * 3, 3)
    ] * 2
    saved.write_text(saved.read_text(), encoding="utf-16")  # As PowerShell redirects.
    assert cli.main(["bench", "show", str(saved), "--plot", str(second)]) == 0
    assert capsys.readouterr().out == "mgpu bench matmul --transpose-b\n" + table
    assert first.read_bytes() == second.read_bytes() and ElementTree.parse(first).getroot().tag.endswith("svg")


def test_the_workloads_of_a_file(race, tmp_path, capsys):
    (file := tmp_path / "own.py").write_text(
        "import dataclasses\n"
        "from mgpu.tools import workloads\n"
        "sizes = {'small': 8, 'large': 16}\n"
        "matmul = workloads.WORKLOADS['matmul']\n"
        "WORKLOADS = {name: dataclasses.replace(matmul, shapes=((n,) * 3,)) for name, n in sizes.items()}\n"
    )
    assert race(words=("file", file)) == 0
    assert re.fullmatch(r"small\n.* 8x8x8 .* 3.000 .*large\n.* 16x16x16 .*", capsys.readouterr().out, re.DOTALL)
    assert race("large", "--json", saved := tmp_path / "a.json", words=("file", file)) == 0
    assert json.loads(saved.read_text())["workload"] == "large"
    assert race("--json", saved, words=("file", file)) == 1 and "saves one workload" in capsys.readouterr().err
    assert race("tiny", words=("file", file)) == 1 and "It has small and large" in capsys.readouterr().err
    file.write_text("")
    assert race(words=("file", file)) == 1 and "needs `WORKLOADS`" in capsys.readouterr().err


def test_a_terminal_sees_progress(race, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert race() == 0
    assert "8x8x8 (1 of 1): round 3 of 3" in capsys.readouterr().err


def test_a_later_failure_keeps_earlier_results(race, tmp_path):
    saved = tmp_path / "a.json"
    assert race("16x8x8", "--json", saved, ours=lambda a, b: a @ b * (len(a) == 8)) == 1
    assert [row["shape"] for row in json.loads(saved.read_text())["rows"]] == [[8, 8, 8]]


def test_a_peer_that_is_not_cublas_is_refused(race, capsys):
    assert race(peer_kernel="gemm_fusion_dot") == 1
    assert "did not call cuBLAS" in capsys.readouterr().err


def test_a_wrong_result_is_not_timed(race, capsys):
    assert race(ours=jnp.add) == 1
    assert "wrong result" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("", "is not JSON"),
        ("[]", "holds no benchmark"),
        ('{"format": "mgpu bench", "version": 2}', "has version 2"),
        ('{"format": "mgpu bench", "version": 1}', "lacks 'rows'"),
    ],
)
def test_a_bad_saved_file(command, tmp_path, text, complaint):
    (tmp_path / "a.json").write_text(text)
    status, _, error = command("bench", "show", "a.json")
    assert status == 1 and complaint in error
