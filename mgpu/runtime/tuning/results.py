"""What tuning found."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

Verdict = Literal["ok", "refused", "wrong", "failed", "hung"]


@dataclasses.dataclass(frozen=True)
class Trial:
    """How one configuration fared. Only one that is "ok" on a GPU has a time, and only the others have a reason."""

    config: Any
    verdict: Verdict
    milliseconds: float | None = None
    reason: str = ""

    def __str__(self) -> str:
        outcome = self.verdict if self.milliseconds is None else f"{self.milliseconds * 1e3:,.1f} µs"
        return f"{self.config!r}: {outcome}" + (f": {self.reason.splitlines()[0]}" if self.reason else "")


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The winning configuration, the trials of all in their order, and the file that remembers them."""

    config: Any
    trials: tuple[Trial, ...]
    path: Path | None

    def __str__(self) -> str:
        return "\n".join(f"{'*' if trial.config is self.config else ' '} {trial}" for trial in self.trials)
