"""The file that remembers one problem's trials on one kind of GPU. docs/autotune.md gives its format."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mgpu.compiler import disk_cache
from mgpu.compiler.whole_files import replace_file
from mgpu.runtime.tuning.call import stable_text
from mgpu.runtime.tuning.results import Trial, Verdict

FORMAT_VERSION = 1
_LONGEST_NAME = 60


def _folder() -> Path | None:
    if chosen := os.environ.get("MGPU_AUTOTUNE_DIR"):
        return Path(os.path.expanduser(chosen))
    cache = disk_cache.root_folder()
    return cache and cache / "autotune"


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:_LONGEST_NAME]


class Record:
    """The trials so far, each by its configuration's position and with the fingerprint of the code that ran."""

    def __init__(self, problem: dict[str, Any], configs: Sequence[Any]) -> None:
        self._configs = configs
        self._problem = problem | {"configs": [stable_text(repr(config)) for config in configs]}
        key = hashlib.sha256(json.dumps(self._problem, sort_keys=True).encode()).hexdigest()[:16]
        name = "-".join((_file_name(problem["function"]), _file_name(problem["device"]), key))
        folder = _folder()
        self.path = folder and folder / f"{name}.v{FORMAT_VERSION}.json"
        self.trials: dict[int, tuple[Trial, str | None]] = {}
        self.winner: int | None = None

    def load(self) -> None:
        """Reads the file. One that is missing or damaged counts as empty."""
        self.trials, self.winner = {}, None
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
            stored = json.loads(self.path.read_text()) if self.path else {}
            if stored["version"] == FORMAT_VERSION and stored["problem"] == self._problem:
                trials = dict(map(self._parse, stored["trials"]))
                if stored["winner"] is None or trials[stored["winner"]][0].verdict == "ok":
                    self.trials, self.winner = trials, stored["winner"] and int(stored["winner"])

    def _parse(self, row: dict[str, Any]) -> tuple[int, tuple[Trial, str | None]]:
        index, verdict, time = row["config"], row["verdict"], row["milliseconds"]
        if index not in range(len(self._configs)) or verdict not in typing.get_args(Verdict):
            raise ValueError(row)
        trial = Trial(self._configs[index], verdict, None if time is None else float(time), str(row["reason"]))
        return index, (trial, row["code"])

    def save(self) -> None:
        """Replaces the file in one step."""
        if self.path is None:
            return
        rows = [
            {"config": index, "verdict": x.verdict, "milliseconds": x.milliseconds, "reason": x.reason, "code": code}
            for index, (x, code) in sorted(self.trials.items())
        ]
        stored = {"version": FORMAT_VERSION, "problem": self._problem, "trials": rows, "winner": self.winner}
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(self.path, json.dumps(stored, indent=1).encode())
        except OSError as error:
            warnings.warn(f"autotune cannot store its results: {error}. Set MGPU_AUTOTUNE_DIR.", stacklevel=2)
            self.path = None

    @contextlib.contextmanager
    def locked(self, before_waiting: Callable[[], None]) -> Iterator[None]:
        """Lets one process or thread tune this problem. The others then read its winner."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if self.path:
                    for folder in (self.path.parent.parent, self.path.parent):  # The first may be the cache's.
                        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    lock = stack.enter_context(self.path.with_suffix(".lock").open("a"))
                    try:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        before_waiting()
                        fcntl.flock(lock, fcntl.LOCK_EX)
            yield
