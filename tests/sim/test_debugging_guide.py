"""Each kernel in docs/debugging.md gets the finding shown beside it, and its fix removes all findings."""

import pathlib
import re

import pytest

GUIDE = (pathlib.Path(__file__).parents[2] / "docs" / "debugging.md").read_text()
SECTIONS = re.findall(r"```python\n(.*?)```\s*```text\n\[(.*?)\](.*?)```\s*```diff\n(.*?)```", GUIDE, re.S)


def report_of(code):
    names = {}
    exec(compile(code, "kernel.py", "exec"), names)
    return names["report"]


def side_of(diff, sign):
    return "\n".join(line[1:] for line in diff.splitlines() if line[0] in (" ", sign))


def test_no_kernel_of_the_guide_is_missed():
    assert [kind for _, kind, _, _ in SECTIONS] == re.findall(r"^### ([a-z-]+)$", GUIDE, re.M)
    assert 0 < len(SECTIONS) == GUIDE.count("```python")


@pytest.mark.parametrize("code, kind, message, diff", SECTIONS, ids=[section[1] for section in SECTIONS])
def test_a_broken_kernel_and_its_fix(code, kind, message, diff):
    lines = {int(line) for line in re.findall(r"kernel.py:(\d+)", message)}
    assert (kind, lines) in [(f.kind, {line for _, line in f.locations}) for f in report_of(code).findings]
    assert not report_of(code.replace(side_of(diff, "-"), side_of(diff, "+"))).findings
