import textwrap

import pytest

from mgpu.tools import cli


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `mgpu` in a new folder, and returns its status, its stdout and its stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)  # The workers of pytest-xdist inherit one.

    def run(*arguments):
        try:
            status = cli.main(list(map(str, arguments)))
        except SystemExit as refusal:
            status = refusal.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def write(tmp_path):
    """Saves a program that starts with the usual imports on its first line, and returns its name."""

    def save(text, name="k.py"):
        (tmp_path / name).write_text("import jax, mgpu, numpy as np" + textwrap.dedent(text))
        return name

    return save
