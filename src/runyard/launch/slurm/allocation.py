"""`python -m runyard.launch.slurm.allocation TICKET_FOLDER`: the process of a Slurm job.

It starts each run's supervisors, stops them before the time limit, and decides on a requeue.
"""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runyard.base.console import notice
from runyard.base.units import parse_duration
from runyard.launch.backend.cancel import TARGET_REACHED, unmet_need, withdraw, withdraw_for_need
from runyard.launch.backend.interface import backend_of, refresh
from runyard.launch.backend.requeue import conclude, requeue_run
from runyard.launch.host.signals import Signals
from runyard.launch.slurm import commands
from runyard.launch.slurm.commands import Facts, SlurmError
from runyard.launch.slurm.poll import last_words
from runyard.launch.slurm.script import save_time
from runyard.launch.slurm.steps import Ear, start_supervisors
from runyard.store.home import Home
from runyard.store.run import Attempt, Run
from runyard.store.script_checkpoints import has_saved
from runyard.store.status import LIVE, SETTLED, attempt_state, may_go_on, state_of
from runyard.store.sweeps import Sweep
from runyard.store.tickets import Slot, Ticket

_CHECKPOINT_LOOK_SECONDS = 1.0
_ASK_AGAIN_SECONDS = 300.0
_TICK_SECONDS = 0.5
_LINGER_SECONDS = 20.0  # for the other nodes' supervisors to exit, once the outcome is written
_RETRY_SECONDS = 5.0
_TRIES = 24  # of a call to a controller that does not answer
_TIME_LIMIT = "it reached its time limit on Slurm"
_PREEMPTED = "Slurm preempted it"
_CUT_BY = {"TimeLimit": _TIME_LIMIT, "NodeDown": "Slurm lost one of its nodes"}


@dataclass
class _Step:
    run: Run
    processes: "list[subprocess.Popen[bytes]]"  # supervisors, or their srun
    subqueue: int
    is_signalled: bool = False  # Slurm has sent the job's steps SIGTERM, as it does to preempt
    is_told: bool = False
    give_up_at: float = math.inf


class _Fate(NamedTuple):
    """What is happening to this job. SIGTERM alone does not say: scancel and preemption both send it."""

    is_known: bool  # the controller answered
    is_killed: bool
    is_requeued: bool
    cut_by: str | None


class Allocation:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._record = slot.ticket.record
        self._home = Home(slot.ticket.home)
        self._job = slot.job() or ""
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
        self._name = f"{self._job}.{self._restarts}"
        self._steps: list[_Step] = []
        self._began = time.monotonic()
        self._stop_at = math.inf
        self._next_look = 0.0
        self._is_warned = self._has_heeded_kill = False
        self._continues = any(attempt.request().job.continues for attempt in slot.attempts())
        self._stopping: str | None = None  # why it stops by its own choice, and then asks for a requeue
        self._signals = Signals()
        self._ear = Ear()
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "_is_warned", True))

    def run(self) -> int:
        """The exit code is 0 if all its runs succeeded, which is what Slurm's dependencies go by."""
        attempts = self._slot.attempts()
        if (limit := self._record.seconds) and self._continues:
            self._stop_at = self._began + limit - save_time(self._record.target, limit)
        waiting = deque(attempt.run for attempt in attempts if self._revive(attempt))
        while self._steps or (waiting and not self._is_ending):
            self._heed_warning()
            self._heed_kill()
            if self._ear.has_heard():
                for step in self._steps:
                    step.is_signalled = True
            self._heed_checkpoints()
            while waiting and len(self._steps) < self._record.at_once and not self._is_ending:
                if not self._start(waiting[0]):
                    break
                waiting.popleft()
            for step in [step for step in self._steps if self._has_ended(step)]:
                self._steps.remove(step)
                self._after(step)
            if self._steps or waiting:
                self._signals.sleep(_TICK_SECONDS)
        self._ear.close()
        attempts = self._slot.attempts()
        if self._stopping and (queued := [attempt.run for attempt in attempts if attempt.start() is None]):
            problem = self._requeue(queued)
            for run in queued if problem else []:
                withdraw(
                    run.latest(), "interrupted", f"{self._stopping}, and no requeue was possible: {problem}"
                )
        return int(any(attempt_state(attempt).status not in SETTLED for attempt in attempts))

    @property
    def _is_ending(self) -> bool:
        return self._stopping is not None or self._signals.received is not None

    def _revive(self, attempt: Attempt) -> bool:
        """Whether the run has an attempt to start. Slurm starts a job again only once its last is gone."""
        if (start := attempt.start()) is None or start.allocation == self._name:
            return start is None
        if (outcome := attempt.outcome()) is not None and not may_go_on(attempt, outcome):
            return False
        reason = outcome.reason if outcome else "its node failed, or Slurm killed it before it had saved"
        return requeue_run(attempt.run, reason) is not None

    def _heed_warning(self) -> None:
        if self._is_warned:
            self._is_warned = False
            self._stop_at = min(self._stop_at, self._time_to_stop())
        if time.monotonic() >= self._stop_at:
            self._stopping = self._stopping or _TIME_LIMIT

    def _heed_checkpoints(self) -> None:
        """A script with no `resume:` shows that it can continue by saving, and only then may be requeued."""
        if self._continues or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _CHECKPOINT_LOOK_SECONDS
        if any(has_saved(step.run.latest()) for step in self._steps):
            self._next_look += _ASK_AGAIN_SECONDS
            with contextlib.suppress(SlurmError):
                commands.allow_requeue(self._job)
                self._next_look = math.inf

    def _heed_kill(self) -> None:
        """At the limit itself Slurm may not wait for a save, so the requeue cannot wait for it either."""
        if self._signals.received is not None and not self._has_heeded_kill:
            self._has_heeded_kill = True
            if self._continues and self._fate().cut_by == _TIME_LIMIT:
                self._stopping = _TIME_LIMIT
                if self._steps:
                    self._requeue([step.run for step in self._steps])

    def _time_to_stop(self) -> float:
        """Now, unless the limit is the partition's own, and so short that the warning came far too soon."""
        if self._record.seconds is None:
            with contextlib.suppress(SlurmError, ValueError):
                facts = commands.describe(self._job)
                limit, used = parse_duration(facts.time_limit), parse_duration(facts.time_used)
                lead = save_time(self._record.target, limit)
                if lead < self._record.target.slurm.save_time and not facts.is_preempted:
                    return time.monotonic() + limit - lead - used
        return time.monotonic()

    def _start(self, run: Run) -> bool:
        """Start or end the run. False if it must wait for a need that is not among Slurm's dependencies."""
        if not (attempt := self._slot.attempt_of(run.id)) or attempt.start() is not None:
            return True
        record = run.record()
        if problem := unmet_need(self._home, record):
            withdraw_for_need(attempt, problem)
        elif record.trial and Sweep(self._home.path, record.trial.sweep).bars(attempt):
            withdraw(attempt, "stopped", TARGET_REACHED)
        elif any(
            state_of(one).status in LIVE for ids in record.needs.values() for one in self._home.existing(ids)
        ):
            refresh(self._home)
            return False
        else:
            subqueue = min(set(range(self._record.at_once)) - {step.subqueue for step in self._steps})
            processes = start_supervisors(attempt, self._record, self._name, subqueue, self._ear)
            self._steps.append(_Step(run, processes, subqueue))
        return True

    def _has_ended(self, step: _Step) -> bool:
        if all([process.poll() is not None for process in step.processes]):  # noqa: C419
            return True
        attempt = self._slot.attempt_of(step.run.id)
        start, outcome = (attempt.start(), attempt.outcome()) if attempt else (None, None)
        if outcome is not None:  # srun waits for a node that it cannot reach
            linger = 0.0 if outcome.cause in ("node", "link") else _LINGER_SECONDS
            step.give_up_at = min(step.give_up_at, time.monotonic() + linger)
            if time.monotonic() > step.give_up_at:
                for process in step.processes:
                    process.kill()
        elif start is not None and (self._is_ending or step.is_signalled) and not step.is_told:
            step.is_told = True
            if (supervisor := start.supervisor.find()) is not None:  # it passes the word to the other nodes
                with contextlib.suppress(ProcessLookupError):
                    os.kill(supervisor.pid, signal.SIGTERM)
            else:
                with contextlib.suppress(SlurmError):
                    commands.cancel([self._job], "--signal=TERM")
        return False

    def _after(self, step: _Step) -> None:
        """Decide what the end of a run's supervisors means."""
        if (attempt := self._slot.attempt_of(step.run.id)) is None:
            return
        if (outcome := attempt.outcome()) is not None and not may_go_on(attempt, outcome):
            return
        fate = self._fate()
        cut_by = self._stopping or fate.cut_by
        is_final = fate.is_killed and not (fate.is_requeued or fate.cut_by == _TIME_LIMIT)
        if attempt.start() is None:
            self._stopping = cut_by
            if not (cut_by or fate.is_killed):
                said = last_words(attempt.path / "supervisor.txt")
                withdraw(attempt, "failed", f"its supervisor could not start: {said}")
        elif is_final and not fate.is_known:
            pass  # the job's next start, or a poll, will show what happened
        elif is_final and fate.cut_by:
            conclude(attempt, "interrupted", f"{fate.cut_by}, and did not requeue it")
        elif is_final:
            conclude(attempt, "cancelled", f"Slurm job {self._job} was cancelled")
        elif cut_by == _TIME_LIMIT and not attempt.request().job.continues:
            conclude(attempt, "failed", _TIME_LIMIT, "time")
        elif outcome and outcome.status == "interrupted" and not cut_by:  # someone signalled the job itself
            conclude(attempt, outcome.status, outcome.reason)
        else:
            own_reason = outcome.reason if outcome else "its supervisor ended without recording an outcome"
            reason = own_reason if outcome and outcome.status == "failed" else cut_by or own_reason
            if requeue_run(step.run, reason, "time" if reason == _TIME_LIMIT else "") is not None:
                self._stopping = cut_by or reason

    def _fate(self) -> _Fate:
        try:
            facts = commands.describe(self._job)
        except SlurmError as error:
            notice(f"runyard: {error}")
            facts = Facts()
        is_requeued = facts.restarts > self._restarts
        is_killed = self._signals.received is not None or facts.state in ("COMPLETING", "CANCELLED")
        cut_by = _PREEMPTED if facts.is_preempted else _CUT_BY.get(facts.reason)
        cut_by = cut_by or ("Slurm requeued it" if is_requeued else None)
        return _Fate(bool(facts.state), is_killed, is_requeued, cut_by)

    def _requeue(self, runs: list[Run]) -> str | None:
        """Returns why it could not. scontrol would also bring back a cancelled job, so that is ruled out."""
        for _ in range(_TRIES):
            fate = self._fate()
            if fate.is_requeued or (fate.is_killed and fate.cut_by != _TIME_LIMIT):
                return None
            try:
                backend_of(self._record.target).requeue(runs)
            except SlurmError as error:
                problem = str(error)
            else:
                notice(f"runyard: requeued, since {self._stopping}")
                return None
            if fate.is_known:  # the controller answers, so this is a refusal
                break
            self._signals.sleep(_RETRY_SECONDS)
        return problem


def main(folder: Path) -> int:
    os.environ.pop("SLURM_CLUSTERS", None)  # from here, the job's cluster is the local one
    ticket = Ticket(folder.parents[1], int(folder.name))
    if not ticket.claim_job_id(os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ["SLURM_JOB_ID"]):
        notice(f"runyard: job {ticket.job_id()} has these runs. `runyard resume` submits runs again.")
        return 1
    return Allocation(Slot(ticket, int(os.environ.get("SLURM_ARRAY_TASK_ID", "0")))).run()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
