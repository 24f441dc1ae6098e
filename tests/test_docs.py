"""Every Python block in the manual is a whole program, and runs. So does every `mgpu` command in a shell block."""

import pathlib
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from mgpu.runtime import devices
from mgpu.tools import cli

ROOT = pathlib.Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^```(.*)\n((?:.*\n)*?)```$", re.M)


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


@pytest.mark.parametrize("script", blocks("sh"))
def test_a_shell_block_works(script, tmp_path, monkeypatch, capsys):
    for folder in ("docs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    for line in script.replace("\\\n", "").splitlines():
        for command in " ".join(map(shlex.quote, shlex.split(line, comments=True))).split("'&&'"):
            match shlex.split(command):
                case ["mgpu", "bench", workload, *_] as words if workload != "show":
                    with monkeypatch.context() as patch:
                        patch.setattr(devices, "gpu_in_use", lambda: None)
                        assert cli.main(words[1:]) == 1 and "need a GPU" in capsys.readouterr().err
                case ["mgpu", *words] | ["python", "-m", "mgpu", *words]:
                    assert cli.main(words) == 0, command
                case ["python", path, *_]:  # tests/test_examples.py runs the examples.
                    assert (ROOT / path).is_file()
                case ["make", *words]:  # .ci/run makes these.
                    subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
                case words:
                    assert not words or words[0] in (".", "pip", "cmake") or "fuzz" in words[0], command


def test_every_environment_variable_is_listed():
    sources = [*ROOT.glob("mgpu/**/*.py"), *ROOT.glob("csrc/**/*.cc")]
    used = {name for path in sources for name in re.findall(r'"((?:MGPU|MOSAIC_GPU)_[A-Z_]+)"', path.read_text())}
    assert used and used <= set(re.findall(r"`([A-Z_]+)", (ROOT / "docs" / "limits.md").read_text()))
