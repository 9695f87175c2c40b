"""Live progress bars on a terminal, and plain lines anywhere else."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass, field
from typing import Any, Self

from runyard.base.console import notice
from runyard.base.units import format_duration
from runyard.cli.output import cell, visible
from runyard.store.metrics import AttemptReader, Row
from runyard.store.run import Attempt, Run

_REFRESH_SECONDS = 0.2
_MOST_BARS = 12


@dataclass
class _Bar:
    task: Any
    attempt: Attempt
    values: Row = field(default_factory=dict)
    first_seen: tuple[float, int] | None = None  # a time and a step, for the pace
    total: int | None = None

    def __post_init__(self) -> None:
        self.reader = AttemptReader(self.attempt)

    def advance(self) -> None:
        for row in self.reader.read():
            self.values |= row
        if self.total is None and (training := self.attempt.training()) is not None:
            self.total = training.total_steps
            self.values.setdefault("step", training.start_step)
            self.first_seen = (time.monotonic(), self.values["step"])

    def caption(self) -> str:
        values = self.values
        if "step" not in values:
            return "starting"
        parts = [f"step {values['step']:,}" + (f"/{self.total:,}" if self.total else "")]
        if self.total is None:
            return "  ".join(
                parts + [f"{visible(name)} {cell(values[name])}" for name in values if name != "step"][:3]
            )
        for label, name in (("loss", "train/loss"), ("valid", "valid/loss")):
            parts += [f"{label} {values[name]:.3f}"] if values.get(name) is not None else []
        parts += [f"{values['tokens_per_s']:,.0f} tokens/s"] if values.get("tokens_per_s") else []
        if self.first_seen is not None and values["step"] > self.first_seen[1]:
            pace = (time.monotonic() - self.first_seen[0]) / (values["step"] - self.first_seen[1])
            parts.append(f"{format_duration(pace * (self.total - values['step']))} left")
        return "  ".join(parts)


class ProgressDisplay:
    def __init__(self) -> None:
        self.is_live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._progress: Any = None
        self._bars: dict[int, _Bar] = {}
        self._count: Any = None
        self._next_refresh = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress is not None:
            with contextlib.suppress(OSError):
                self._progress.stop()

    def say(self, message: str) -> None:
        if self._progress is None:
            notice(message)
            return
        with contextlib.suppress(OSError):  # the terminal has closed
            self._progress.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def add_run(self, run: Run) -> None:
        if self.is_live and len(self._bars) < _MOST_BARS:
            self._bars[run.id] = _Bar(
                self._bar_group().add_task(f"run {run.id}", total=None, caption=""), run.latest()
            )

    def remove_run(self, run: Run) -> None:
        if (bar := self._bars.pop(run.id, None)) is not None:
            self._progress.remove_task(bar.task)

    def set_count(self, ended: int, total: int) -> None:
        if self.is_live and total:
            if self._count is None:
                self._count = self._bar_group().add_task("all", total=total, caption="")
            self._progress.update(self._count, completed=ended, caption=f"{ended} of {total} ended")

    def refresh(self) -> None:
        if self._progress is None or time.monotonic() < self._next_refresh:
            return
        self._next_refresh = time.monotonic() + _REFRESH_SECONDS
        for number, bar in self._bars.items():
            if not bar.attempt.is_newest():  # a retry
                bar = self._bars[number] = _Bar(bar.task, bar.attempt.run.latest())
            bar.advance()
            self._progress.update(
                bar.task, total=bar.total, completed=bar.values.get("step", 0), caption=bar.caption()
            )
        with contextlib.suppress(OSError):
            self._progress.refresh()

    def _bar_group(self) -> Any:
        if self._progress is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            self._progress = Progress(
                TextColumn("{task.description}"),
                BarColumn(bar_width=16),
                TextColumn("{task.fields[caption]}", markup=False),
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._progress.start()
        return self._progress
