"""Where a command's output goes: files, pipes, full disks and poor terminals."""

import os
import subprocess
import sys

import pytest

from mgpu.tools import files


def test_a_replaced_file_keeps_its_permissions_and_its_links(tmp_path):
    real, link = tmp_path / ("a" * 250), tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    files.write(link, "new")
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o600) and set(tmp_path.iterdir()) == {real, link}


def test_a_failed_write_keeps_the_old_file_and_names_it(command, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.svg").write_text("old")
    monkeypatch.setattr(os, "replace", fail)
    assert command("layout", "wgmma", "-o", "a.svg")[2] == "mgpu: a.svg cannot be written: No space left on device.\n"
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_read_only_folder_is_refused_before_any_work(command, tmp_path, monkeypatch):
    (tmp_path / "a.html").touch()
    monkeypatch.setattr(os, "access", lambda path, _: not os.path.isdir(path))  # Root may write anywhere.
    assert "permission is denied" in command("inspect", "missing.py", "--html", "a.html")[2]


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        run = subprocess.run([sys.executable, "-m", "mgpu", "layout", "wgmma"], stdout=pipe, stderr=subprocess.PIPE)
    assert run.returncode == 141 and b"Broken" not in run.stderr


def test_a_full_disk_is_named_once(command, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # Closing it flushes, as Python's exit does.
        patch.setattr(sys, "stdout", full)
        status, _, error = command("layout")
    assert status == 1 and error.count("No space left") == 1


@pytest.mark.parametrize("columns", [40, 60, 80])
def test_a_narrow_terminal_without_unicode_gets_each_bar_on_one_line(command, monkeypatch, tmp_path, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    with open(tmp_path / "out", "w", encoding="ascii") as out, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        assert command("inspect", "mgpu.ops:softmax", "--args", "f32:8x128")[0] == 0
    lines = (tmp_path / "out").read_text().splitlines()
    bars = [line for line in lines if "#." in line or "##" in line or "...." in line]
    assert max(map(len, lines)) <= columns and bars and all(line.strip("#. ") for line in bars)
