"""The commands in docs/simulator.md build the fuzzer, and it finds nothing in a short run."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
RUNS = 10_000


@pytest.mark.exhaustive
def test_the_fuzzer_builds_and_runs_as_documented(tmp_path):
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "simulator.md").read_text(), re.S)
    if not shutil.which(compiler := re.search(r"CXX_COMPILER=(\S+)", script)[1]):
        pytest.skip(f"needs {compiler}")
    for name in ("CMakeLists.txt", "csrc", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    environment = os.environ | {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count()),
    }
    script, shortened = re.subn(r"-max_total_time=\d+", f"-runs={RUNS} -seed=1", script)
    assert shortened
    run = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, errors="replace")
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-6000:]
    assert re.search(r"seed corpus: files: [1-9]", run.stderr) and f"Done {RUNS} runs" in run.stderr
