"""Runs as data for pandas: `pandas.DataFrame(runyard.runs())` has a row a run."""

import os
from pathlib import Path
from typing import Any

from runyard.spec.values import flatten
from runyard.store.home import Home
from runyard.store.metrics import history
from runyard.store.query.describe import describe_run
from runyard.store.run import Run
from runyard.store.status import summarize_all


class RunInfo(dict[str, Any]):
    """What `runyard ls --json` gives for a run, and each setting and last metric under its own name."""

    def history(self) -> list[dict[str, Any]]:
        """The metrics, one row a step."""
        return history(Run(self["path"]))


class Runs(list[RunInfo]):
    def history(self) -> list[dict[str, Any]]:
        """Every run's metrics, one row for each run and step, with the run's `id`."""
        return [{**row, "id": run["id"]} for run in self for row in run.history()]


def runs(*references: str | int, home: str | os.PathLike[str] | None = None) -> Runs:
    """All runs, or those that numbers, names, ranges and sweeps mean, from the usual home or another."""
    found = Home.find() if home is None else Home(Path(home).expanduser().absolute())
    chosen = found.select(map(str, references)) if references else found.runs()
    result = Runs()
    for summary in summarize_all(chosen):
        info = RunInfo(describe_run(summary))
        sections = {
            "config": flatten(info["config"]),
            "metrics": summary.metrics,
            "reported": info["reported"],
        }
        for section, values in sections.items():
            info.update({f"{section}.{key}" if key in info else key: value for key, value in values.items()})
        result.append(info)
    return result
