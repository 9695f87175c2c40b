"""Finds the earlier run that makes a new one unnecessary: one of which all that counts is known and equal."""

import contextlib
import functools
import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from runyard.base.version import VERSION
from runyard.launch.host.python_env import as_it_is_now, python_facts
from runyard.launch.project.libraries import digest_of, stamps_of
from runyard.launch.project.products import has_its_products
from runyard.spec.job import Job
from runyard.store import checkpoints
from runyard.store.environments import changes_between, environments_of
from runyard.store.home import Home
from runyard.store.records import DamagedRecord, Python, RunRecord
from runyard.store.run import Run
from runyard.store.status import LIVE, SETTLED, state_of

Role = Literal["trial", "need", "implied"]
"""What a run is wanted for: its metrics, its files, or the files that a recipe's settings call for."""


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
        self._pythons: dict[str, bool] = {}
        self._digests: dict[str, str] = {}
        self._edits: dict[str, float] = {}
        self._intact: dict[int, bool] = {}

    def take(self, wanted: RunRecord, *, role: Role, or_live: bool) -> Run | None:
        """The newest equal run that succeeded, or is under way if `or_live`. Each is given out once."""
        candidates = self._by_identity.get(wanted.identity, []) if wanted.identity else []
        for run in reversed(candidates):
            with contextlib.suppress(DamagedRecord):
                state = state_of(run)
                succeeded = state.status in SETTLED and state.exit_code is not None
                if not (succeeded or (or_live and state.status in LIVE)) or _inputs_moved(run):
                    continue
                if succeeded and not self._still_holds(run, wanted, role):
                    continue
                # A fork must find the image tokenizer that its parent had, whatever has been installed since.
                if role == "implied" or self._has_todays_packages(run, is_over=succeeded):
                    candidates.remove(run)
                    return run
        return None

    def _still_holds(self, run: Run, wanted: RunRecord, role: Role) -> bool:
        """Whether its data is known, and the files that it read, or is wanted for, are as they were left."""
        if not all(attempt.is_data_checked() for attempt in run.attempts() if attempt.outcome()):
            return False
        needed = self._home.existing(number for numbers in wanted.needs.values() for number in numbers)
        if role != "trial" and not (self._is_intact(run) and _has_its_checkpoint(run)):
            return False
        return all(map(self._is_intact, needed))

    def _is_intact(self, run: Run) -> bool:
        if run.id not in self._intact:
            self._intact[run.id] = has_its_products(run)
        return self._intact[run.id]

    def _has_todays_packages(self, run: Run, *, is_over: bool) -> bool:
        """Each Python that it started, and each library that it loaded, is as it was then."""
        request, environments = run.latest().request(), environments_of(run)
        if is_over and not (environments and environments[-1].is_whole):
            return False
        is_contained = bool(request.job.image and request.target.container)  # the image's digest covers them
        began = min((start.time for one in run.attempts() if (start := one.start())), default=0.0)
        for found in environments:
            if found.doubts or (request.job.recipe and found.runyard != VERSION):
                return False
            pythons = [found, *found.others] if found.has_run and not is_contained else []
            if not all(map(self._is_unchanged, pythons)):
                return False
            if not is_contained and any(self._last_edit_of(place) > began for place in found.imported):
                return False
            if any(self._digest_of(library.place) != library.digest for library in found.libraries):
                return False
        return True

    def _is_unchanged(self, python: Python) -> bool:
        if (key := repr((python_facts(python), python.stamp))) not in self._pythons:
            now = as_it_is_now(python)
            self._pythons[key] = not changes_between(python, now) and python.origins == now.origins
        return self._pythons[key]

    def _last_edit_of(self, place: str) -> float:
        if place not in self._edits:
            self._edits[place] = max((time for _, time in stamps_of(place).values()), default=0) / 1e9
        return self._edits[place]

    def _digest_of(self, place: str) -> str:
        if place not in self._digests:
            self._digests[place] = digest_of(place, stamps_of(place))
        return self._digests[place]

    @functools.cached_property
    def _by_identity(self) -> dict[str, list[Run]]:
        found = defaultdict(list)
        for run, record in self._home.records():
            found[record.identity].append(run)
        return found


def _has_its_checkpoint(run: Run) -> bool:
    """`gc --all-checkpoints` takes a recipe's model away, and leaves the run done."""
    training, stored = run.latest().training(), checkpoints.checkpoints(run)
    return training is None or training.total_steps == 0 or (bool(stored) and stored[-1].damage() is None)


def _inputs_moved(run: Run) -> bool:
    """Whether its inputs changed while it waited or ran, or a run that it needs has gone on since."""
    if any(one.changed_data_path.exists() or one.resent_data_path.exists() for one in run.attempts()):
        return True
    if any(attempt.edited_code_path.exists() for attempt in run.attempts()):
        return True
    if any(outcome.wrote for attempt in run.attempts() if (outcome := attempt.outcome())):
        return True
    start = run.latest().start()
    needed = Home.of(run).existing(number for numbers in run.record().needs.values() for number in numbers)
    return start is not None and any(other.latest().request().submitted > start.time for other in needed)
