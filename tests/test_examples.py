import pathlib
import runpy

import pytest

EXAMPLES = sorted((pathlib.Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_passes_its_own_checks_with_no_hazard(path, monkeypatch):
    monkeypatch.setenv("MGPU_CHECK", "strict")
    runpy.run_path(str(path), run_name="__main__")
