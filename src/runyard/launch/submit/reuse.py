"""Finds the earlier run that makes a new one unnecessary: one of which all that counts is known and equal."""

import contextlib
import functools
import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import msgspec

from runyard.spec.job import Job
from runyard.store.home import Home
from runyard.store.records import DamagedRecord, RunRecord
from runyard.store.run import Run
from runyard.store.status import LIVE, SETTLED, state_of


def identity(job: Job, *others: Any) -> str:
    """Equal for jobs that would compute the same from the same data. Names do not count."""
    settings = (
        job.recipe,
        job.command,
        job.config,
        job.spelling,  # a command gets each value as it was written
        job.env,
        job.mounts,
        job.image,
        job.metric_patterns,
        None if job.recipe else job.resources,  # a recipe's result does not depend on its layout
    )
    return hashlib.sha256(msgspec.json.encode([settings, others], order="sorted")).hexdigest()[:32]


def knows_its_inputs(job: Job, data: Mapping[str, str]) -> bool:
    """A command has to declare them. A recipe reports the files that it reads."""
    if job.inputs is not None:
        return all(data.values())
    return job.recipe is not None and (bool(data) or not job.has_own_recipe)


def knows_its_image(job: Job) -> bool:
    """A tag may move, and a file may be built again."""
    return job.image is None or "@sha256:" in job.image or job.image in (job.inputs or ())


def changed_inputs(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Of those that have a fingerprint in both."""
    return sorted(key for key in before.keys() & now.keys() if before[key] not in ("", now[key]))


class EarlierRuns:
    def __init__(self, home: Home) -> None:
        self._home = home

    def take(self, wanted: RunRecord, *, or_live: bool) -> Run | None:
        """The newest equal run that succeeded, or is under way if `or_live`. Each is given out once."""
        candidates = self._by_identity.get(wanted.identity, []) if wanted.identity else []
        for run in reversed(candidates):
            with contextlib.suppress(DamagedRecord):
                state = state_of(run)
                succeeded = state.status in SETTLED and state.exit_code is not None
                if (succeeded or (or_live and state.status in LIVE)) and not _inputs_moved(run):
                    candidates.remove(run)
                    return run
        return None

    @functools.cached_property
    def _by_identity(self) -> dict[str, list[Run]]:
        found = defaultdict(list)
        for run, record in self._home.records():
            found[record.identity].append(run)
        return found


def _inputs_moved(run: Run) -> bool:
    """Whether its inputs changed while it waited or ran, or a run that it needs has gone on since."""
    if any(attempt.changed_data_path.exists() for attempt in run.attempts()):
        return True
    if any(attempt.edited_code_path.exists() for attempt in run.attempts()):
        return True
    if any(outcome.wrote for attempt in run.attempts() if (outcome := attempt.outcome())):
        return True
    start = run.latest().start()
    needed = Home.of(run).existing(number for numbers in run.record().needs.values() for number in numbers)
    return start is not None and any(other.latest().request().submitted > start.time for other in needed)
