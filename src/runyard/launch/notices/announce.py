"""Decides when a notice is due, and who sends it.

No process waits to do so. Whoever ends a run calls `announce_end`, and a claim lets one of them send.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from runyard.base.files import claim_file, revalidate, write_atomic
from runyard.launch.notices import content, delivery
from runyard.launch.notices.content import Facts
from runyard.spec.notify import is_webhook
from runyard.store.home import Home
from runyard.store.run import Run
from runyard.store.status import LIVE, state_of
from runyard.store.sweeps import Sweep, SweepRecord

LOG = "notices.txt"


class Try(NamedTuple):
    """One host's try at one entry of `notify:`."""

    claim: Path

    @classmethod
    def first(cls, stem: Path, entry: int) -> "Try":
        return cls(Path(f"{stem}-{entry}"))

    @property
    def second(self) -> "Try":
        return Try(Path(f"{self.claim}-again"))

    @property
    def unsent_path(self) -> Path:
        """Holds the notice, if nothing was delivered."""
        return Path(f"{self.claim}-unsent")

    @property
    def over_path(self) -> Path:
        """Exists once the notice has been delivered, or may have been."""
        return Path(f"{self.claim}-over")

    def take(self) -> bool:
        return not self.claim.exists() and claim_file(self.claim, b"")


class Ending(NamedTuple):
    stem: Path  # of its claims
    runs: list[Run]
    describe: Callable[[], Facts]


def announce_end(run: Run, *, is_second_try: bool = False) -> None:
    """Call it whenever the run may have ended. The second try is for what a node could not send."""
    with contextlib.suppress(Exception):  # a notice never fails a run, or a command that looks at one
        if run.latest().request().job.notify and (ending := ending_of(run)):
            _send(run, ending.stem, ending.describe, is_second_try)


def announce_hang(run: Run, summary: str) -> None:
    """For a job that is left to go on. A sweep tells only of its first."""
    with contextlib.suppress(Exception):
        _send(run, hang_stem(run), lambda: content.of_hang(run, summary), is_second_try=False)


def ending_of(run: Run) -> Ending | None:
    """None while the run, or another trial of its sweep, is live."""
    attempt = run.latest()
    if state_of(run).status in LIVE:
        return None
    if (found := _sweep_of(run)) is None:
        return Ending(attempt.path / "notice-end", [run], lambda: content.of_run(run))
    sweep, rules = found
    trials = Home.of(run).existing(rules.runs)
    if any(state_of(trial).status in LIVE for trial in reversed(trials)):  # the last end last
        return None
    # A sweep that is resumed or enlarged ends anew.
    attempts = ascii([(trial.id, trial.latest().number) for trial in trials])
    stem = sweep.path / f"notice-end-{hashlib.sha256(attempts.encode()).hexdigest()[:12]}"
    return Ending(stem, trials, lambda: content.of_sweep(sweep, rules, trials))


def hang_stem(run: Run) -> Path:
    return (found[0].path if (found := _sweep_of(run)) else run.latest().path) / "notice-hang"


def _sweep_of(run: Run) -> tuple[Sweep, SweepRecord] | None:
    if (trial := run.record().trial) is None:
        return None
    sweep = Sweep(run.path.parent, trial.sweep)
    return (sweep, rules) if (rules := sweep.record_if_whole()) else None


def _send(run: Run, stem: Path, describe: Callable[[], Facts], is_second_try: bool) -> None:
    job, secrets = run.latest().request().job, delivery.known_secrets()
    deadline, facts = time.monotonic() + delivery.SECONDS, None
    revalidate(stem.parent)
    for number, written in enumerate(job.notify):
        mine = Try.first(stem, number)
        if is_second_try and mine.unsent_path.exists():
            mine = mine.second
        if not mine.take():
            continue
        problem: Exception | None = None
        try:
            facts = facts or json.loads(secrets.scrub(json.dumps(describe(), ensure_ascii=False)))
            entry = delivery.revealed(written, run, secrets)
            seconds = max(1.0, (deadline - time.monotonic()) / (len(job.notify) - number))
            if is_webhook(entry):
                delivery.post(entry, facts, seconds)
            else:
                delivery.call(entry, facts, job.directory, seconds)
        except Exception as error:
            problem = error
            with (stem.parent / LOG).open("a", encoding="utf-8") as log:
                print(secrets.scrub(f"notify entry {number + 1} on {os.uname().nodename}: {error}"), file=log)
        if isinstance(problem, delivery.Unreachable):
            write_atomic(mine.unsent_path, json.dumps(facts).encode(), "owner")
        else:
            mine.over_path.touch()
