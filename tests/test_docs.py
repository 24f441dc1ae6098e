"""Every Python block in the manual is a whole program, and runs."""

import pathlib
import re
import runpy
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
BLOCKS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
]


@pytest.mark.parametrize("code", BLOCKS)
def test_a_block_runs(code, tmp_path):
    if "import torch" in code:
        pytest.importorskip("torch")
    program = tmp_path / "block.py"
    program.write_text(code)
    if "compat.install" in code:  # It changes what every later import in its process finds.
        subprocess.run([sys.executable, program], check=True)
    else:
        runpy.run_path(str(program), run_name="__main__")
