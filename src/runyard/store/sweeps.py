"""A sweep's folder: its definition, its runs, and what its trials tell each other."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from runyard.base.errors import UserError
from runyard.base.files import claim_file
from runyard.base.readers import narrowest, readers_of, restrict
from runyard.store import records
from runyard.store.records import FORMAT, Code, Record
from runyard.store.run import Attempt

BAYES_AT_ONCE = 4  # on a cluster, where trials that all started together would have nothing to learn from


class Halving(Record, kw_only=True):
    min_step: float
    max_step: float | None
    factor: float
    unit: Literal["step", "report"]


class SweepRecord(Record, kw_only=True):
    """`sweep-N.json`. Enlarging a sweep writes the next version, and the highest one counts."""

    format: int = FORMAT
    version: int = 1
    name: str
    created: float
    method: str
    keys: list[str]
    metric: str | None = None
    goal: str | None = "minimize"  # None leaves it to the metric; a search always has one
    at: str = "last"
    target: float | None = None
    parallel: int | None = None
    early_stop: Halving | None = None
    runs: list[int]  # by slot; some may be an earlier sweep's, which had the same settings, code and data
    blueprint: dict[str, Any]
    code: Code | None = None
    file: str | None = None

    @property
    def declared_goal(self) -> str | None:
        """0.1.0 stored `minimize` even for a sweep that named neither a metric nor a goal."""
        written = self.blueprint.get("draft", {}).get("data", {}).get("sweep") or {}
        is_default = self.metric is None and self.goal == "minimize" and "goal" not in written
        return None if is_default else self.goal

    def cost(self, value: float | None) -> float:
        """A value of the metric, signed so that lower is better. A missing or NaN one is worst."""
        return float("inf") if value is None else -value if self.goal == "maximize" else value


@dataclass(frozen=True)
class Sweep:
    home: Path
    number: int

    @property
    def label(self) -> str:
        return f"s{self.number}"

    @property
    def path(self) -> Path:
        return self.home / "sweeps" / str(self.number)

    @property
    def target_path(self) -> Path:
        """Exists once a trial has reached the sweep's target."""
        return self.path / "target-reached"

    def exists(self) -> bool:
        return (self.path / "sweep-1.json").exists()

    def bars(self, attempt: Attempt) -> bool:
        """Once the target is reached no trial starts, but for a stopped one that the user has resumed."""
        if not self.target_path.exists():
            return False
        outcome = Attempt(attempt.run, attempt.number - 1).outcome()
        return outcome is None or outcome.status != "stopped"

    def record(self) -> SweepRecord:
        numbers = (path.stem.removeprefix("sweep-") for path in self.path.glob("sweep-*.json"))
        version = max((int(number) for number in numbers if number.isdecimal()), default=1)
        return records.require(self.path / f"sweep-{version}.json", SweepRecord)

    def record_if_whole(self) -> SweepRecord | None:
        """For its trials, which go on when the sweep has been removed or its record is damaged."""
        try:
            return self.record() if self.exists() else None
        except records.DamagedRecord as error:
            records.pass_over(str(error))
            return None

    def publish(self, record: SweepRecord) -> None:
        if record.version == 1:
            originals = [record.file, record.code and record.code.root]
            restrict(self.path, narrowest(readers_of(Path(path), self.path) for path in originals if path))
        if not claim_file(self.path / f"sweep-{record.version}.json", records.encode(record)):
            raise UserError(f"someone else has just changed sweep {self.label}; look at it and try again.")

    def report_rung(self, rung: int, run: int, value: float | None) -> list[float | None]:
        """Record a trial's metric at a check of early stopping. Returns every trial's value there."""
        folder = self.path / "rungs" / str(rung)
        folder.mkdir(parents=True, exist_ok=True)
        records.write(folder / f"{run}.json", [value])
        names = [name for name in os.listdir(folder) if not name.startswith(".")]
        reports = (records.read_if_whole(folder / name, tuple[float | None]) for name in names)
        return [report[0] for report in reports if report]
