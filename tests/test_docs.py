"""Every block of code in the manual runs: here, or else in a place that these tests look into."""

import itertools
import pathlib
import re
import runpy
import shlex
import subprocess
import sys

import jax
import pytest
from test_examples import EXAMPLES

import mgpu
from mgpu.runtime import devices
from mgpu.tools import cli
from mgpu.tools.workloads import WORKLOADS

ROOT = pathlib.Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^```(.*)\n((?:.*\n)*?)```$", re.M)
OUTPUT_FLAGS = ("-o", "--html", "--json", "--plot")


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(code for kind, code in FENCE.findall(page.read_text()) if kind == language)
    ]


def test_no_block_escapes_under_another_name():
    kinds = {kind for page in PAGES for kind, _ in FENCE.findall(page.read_text())}
    # tests/sim/test_debugging_guide.py applies the diffs. The rest are output, diagrams and the API's directives.
    assert kinds <= {"python", "sh", "diff", "text", "", "{eval-rst}"}


@pytest.mark.parametrize("code", blocks("python"))
def test_a_block_runs(code, tmp_path):
    if "import torch" in code:
        pytest.importorskip("torch")
    program = tmp_path / "block.py"
    program.write_text(code)
    if "compat.install" in code:  # It changes what every later import in its process finds.
        subprocess.run([sys.executable, program], check=True)
    else:
        runpy.run_path(str(program), run_name="__main__")


def commands(script):
    """Yields the words of each command, without comments and a subshell's brackets."""
    for line in script.replace("\\\n", "").splitlines():
        words = shlex.split(line.strip("()"), comments=True)
        yield from (list(group) for is_joint, group in itertools.groupby(words, "&&".__eq__) if not is_joint)


def commands_of_ci():
    """CI's environment is elsewhere than a user's `.venv`."""
    return list(commands((ROOT / ".ci" / "run").read_text().replace("$VENV", ".venv")))


def rehearse_benchmark(words, capsys):
    """Without a GPU nothing can be timed. The command must say so, and each of its cases must compile."""
    assert cli.main(words) == 1 and "need a GPU" in capsys.readouterr().err
    options = cli.build_parser().parse_args(words)
    workload = WORKLOADS[options.workload]
    for shape in options.shape or workload.shapes:
        case = workload.build(shape, options.dtype, **{name: getattr(options, name) for name in workload.switches})
        inputs = jax.eval_shape(case.prepare, *case.inputs) if case.prepare else case.inputs
        assert mgpu.compile(case.ours, *inputs)
        assert jax.eval_shape(case.ours, *inputs) == jax.eval_shape(case.reference or case.peer, *inputs)


@pytest.mark.parametrize("script", blocks("sh"))
def test_a_shell_block_works(script, tmp_path, monkeypatch, capsys):
    if script in (ROOT / "docs" / "simulator.md").read_text() and "ptx_fuzzer" in script:
        assert ["pytest", "-m", "exhaustive", "tests/sim/test_fuzzer.py"] in [words[-4:] for words in commands_of_ci()]
        return
    for folder in ("docs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    for command in commands(script):
        match command[2:] if command[:3] == ["python", "-m", "mgpu"] else command:
            case ["mgpu", "bench", workload, *rest] if workload != "show" and not devices.gpu_in_use():
                rehearse_benchmark(["bench", workload, *rest], capsys)
            case ["mgpu", *words]:
                assert cli.main(words) == 0, command
                outputs = [path for flag, path in itertools.pairwise(words) if flag in OUTPUT_FLAGS]
                assert all((tmp_path / path).stat().st_size for path in outputs), command
            case ["python", path]:
                assert ROOT / path in EXAMPLES, f"tests/test_examples.py does not run {path}."
            case _:
                assert command in commands_of_ci(), f".ci/run does not run `{shlex.join(command)}`."


def test_every_environment_variable_is_listed():
    sources = [*ROOT.glob("mgpu/**/*.py"), *ROOT.glob("csrc/**/*.cc")]
    used = {name for path in sources for name in re.findall(r'"((?:MGPU|MOSAIC_GPU)_[A-Z_]+)"', path.read_text())}
    assert used and used <= set(re.findall(r"`([A-Z_]+)", (ROOT / "docs" / "limits.md").read_text()))
