"""Finds the earlier run that makes a new one unnecessary: the same settings, code and data."""

import contextlib
import functools
import hashlib
from collections import defaultdict
from typing import Any

import msgspec

from runyard.spec.job import Job
from runyard.store.home import Home
from runyard.store.records import DamagedRecord, RunRecord
from runyard.store.run import Run
from runyard.store.status import LIVE, SETTLED, state_of


def identity(job: Job, *others: Any) -> str:
    """Equal for jobs that would compute the same from the same data. Names and resources do not count."""
    settings = (job.recipe, job.command, job.config, job.env, job.mounts, job.image, job.metric_patterns)
    return hashlib.sha256(msgspec.json.encode([settings, others], order="sorted")).hexdigest()[:32]


class EarlierRuns:
    def __init__(self, home: Home) -> None:
        self._home = home

    def take(self, wanted: RunRecord, *, or_live: bool) -> Run | None:
        """The newest equal run that succeeded, or is under way if `or_live`. Each is given out once."""
        candidates = self._by_identity.get(wanted.identity, [])
        for run, record in reversed(candidates):
            with contextlib.suppress(DamagedRecord):
                state = state_of(run)
                succeeded = state.status in SETTLED and state.exit_code is not None
                if (succeeded or (or_live and state.status in LIVE)) and not self.changed(run, wanted.data):
                    candidates.remove((run, record))
                    return run
        return None

    def changed(self, run: Run, now: dict[str, str]) -> list[str]:
        """The inputs that differ from the run's. What the run wrote counts only if no run left it so."""
        before, outcome = run.record().data, run.latest().outcome()
        differing = sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
        wrote = outcome.wrote if outcome else {}
        return [key for key in differing if key not in wrote or (key, now.get(key)) not in self._left_by_runs]

    @functools.cached_property
    def _by_identity(self) -> dict[str, list[tuple[Run, RunRecord]]]:
        found = defaultdict(list)
        for run, record in self._home.records():
            if record.identity:
                found[record.identity].append((run, record))
        return found

    @functools.cached_property
    def _left_by_runs(self) -> set[tuple[str, str]]:
        left: set[tuple[str, str]] = set()
        for run in self._home.runs():
            with contextlib.suppress(DamagedRecord):
                left.update(outcome.wrote.items() if (outcome := run.latest().outcome()) else ())
        return left
