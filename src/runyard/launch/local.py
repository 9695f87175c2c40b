"""The local backend: starts a supervisor for each queued attempt when its turn and its resources come."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from runyard.base.processes import ProcessId
from runyard.launch.control import withdraw
from runyard.launch.ledger import Entry, Ledger
from runyard.launch.machine import this_machine
from runyard.launch.signals import KILL_NOW, STOP_SIGNALS, Signals
from runyard.spec.secrets import Secrets
from runyard.store.home import Home
from runyard.store.launchers import HEARTBEAT_SECONDS, Launcher, beat
from runyard.store.records import DamagedRecord, Ending, RunRecord
from runyard.store.run import Attempt, Run
from runyard.store.status import LIVE, SETTLED, state_of
from runyard.store.sweeps import Sweep

_POLL_SECONDS = 0.1


class Listener:
    """Told what happens, for a display. By default, nobody is watching."""

    def waiting(self, run: Run, reason: str) -> None: ...

    def started(self, run: Run) -> None: ...

    def ended(self, run: Run) -> None: ...

    def stopping(self) -> None: ...

    def tick(self) -> None: ...


@dataclass
class _Lane:
    """Attempts that start in order: the trials of one sweep, or a single run."""

    sweep: Sweep | None
    parallel: int | None = None
    queued: deque[tuple[Attempt, RunRecord]] = field(default_factory=deque)
    active: set[int] = field(default_factory=set)


class LocalQueue:
    def __init__(
        self, launcher: Launcher, attempts: list[Attempt], watched: list[Run], secrets: Secrets
    ) -> None:
        """`watched` runs are another launcher's; they are waited for, and fill their sweep's places."""
        self._launcher = launcher
        self._home = Home(launcher.home)
        self._secrets = secrets
        self._machine = this_machine()
        self._ledger = Ledger(self._machine)
        self._me = ProcessId.own()
        self._lanes: dict[str, _Lane] = {}
        self._supervisors: dict[Run, subprocess.Popen[bytes]] = {}
        self._watched = list(watched)
        self._listener = Listener()
        # For one round, so that a thousand waiting lanes cost little more than one:
        self._blocked: set[bool] = set()  # whether the jobs that found no room wanted a GPU
        self._statuses: dict[int, str] = {}  # of the runs that others need
        for attempt in attempts:
            record = attempt.run.record()
            self._lane_of(record).queued.append((attempt, record))
        for run in watched:
            self._lane_of(run.record()).active.add(run.id)

    def run(self, listener: Listener) -> int | None:
        """Work until every run has ended. Returns the signal that cut it short, if one did."""
        self._listener = listener
        signals, told, next_beat = Signals(), 0, 0.0
        try:
            while self._supervisors or self._watched or any(lane.queued for lane in self._lanes.values()):
                if signals.received is not None and told <= signals.repeats:
                    self._interrupt(KILL_NOW if told else signals.received)
                    told += 1
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + HEARTBEAT_SECONDS
                    beat(self._launcher.path)
                self._blocked.clear()
                self._statuses.clear()
                changed = self._collect()
                for lane in self._lanes.values():
                    while lane.queued and signals.received is None and self._advance(lane):
                        changed = True
                listener.tick()
                if not changed:
                    signals.sleep(_POLL_SECONDS)
        finally:
            signals.restore()
            self._launcher.retire()
        return signals.received

    def _lane_of(self, record: RunRecord) -> _Lane:
        sweep = Sweep(self._home.path, record.trial.sweep) if record.trial else None
        key = sweep.label if sweep else str(record.id)
        if key not in self._lanes:
            self._lanes[key] = _Lane(sweep, sweep.record().parallel if sweep and sweep.exists() else None)
        return self._lanes[key]

    def _collect(self) -> bool:
        ended = [run for run, supervisor in self._supervisors.items() if supervisor.poll() is not None]
        ended += [run for run in self._watched if self._status_of(run.id) not in LIVE]
        for run in ended:
            if (supervisor := self._supervisors.pop(run, None)) is None:
                self._watched.remove(run)
            elif os.path.isdir(run.folder) and state_of(run).status == "queued":
                attempt = run.latest()
                if attempt.request().launcher == self._launcher.token:
                    withdraw(
                        attempt, "failed", f"its supervisor exited with code {supervisor.returncode} at once"
                    )
            for lane in self._lanes.values():
                lane.active.discard(run.id)
            self._listener.ended(run)
        return bool(ended)

    def _advance(self, lane: _Lane) -> bool:
        """Start or end the lane's first attempt. False if it has to wait."""
        attempt, record = lane.queued[0]
        if not os.path.isdir(attempt.folder) or attempt.start() is not None:  # removed or cancelled
            return self._drop(lane)
        if lane.sweep is not None and lane.sweep.target_path.exists() and not _was_stopped(attempt):
            return self._drop(lane, "stopped", "another trial reached the sweep's target")
        for name, numbers in record.needs.items():
            for number in numbers:
                if (status := self._status_of(number)) not in (*LIVE, *SETTLED):
                    return self._drop(lane, "failed", f"it needs {name}, and run {number} is {status}")
        for name, numbers in record.needs.items():
            if any(self._status_of(number) in LIVE for number in numbers):
                self._listener.waiting(attempt.run, f"for {name}")
                return False
        if lane.parallel is not None and len(lane.active) >= lane.parallel:
            return False
        job = record.job
        if (wants_gpu := self._machine.gpus_for(job) > 0) in self._blocked:
            return False
        wanted = Entry(
            run=attempt.run.folder,
            attempt=attempt.number,
            owner=self._me,
            cpus=self._machine.cpus_for(job, lane.parallel),
            gpus=self._machine.gpus_for(job),
            memory=job.resources.memory or 0,
        )
        devices, others = self._ledger.acquire(wanted)
        if devices is None:
            self._blocked.add(wants_gpu)
            if not self._supervisors:
                self._listener.waiting(attempt.run, "for other runs on this machine to free what it needs")
            return False
        self._start(attempt, devices if devices or job.resources.gpus == 0 else None, crowded=others > 0)
        lane.active.add(attempt.run.id)
        lane.queued.popleft()
        return True

    def _status_of(self, number: int) -> str:
        if number not in self._statuses:
            try:
                self._statuses[number] = state_of(Run(self._home.path / str(number))).status
            except (OSError, DamagedRecord):
                self._statuses[number] = "gone"
        return self._statuses[number]

    def _drop(self, lane: _Lane, status: Ending | None = None, reason: str = "") -> bool:
        attempt, _ = lane.queued.popleft()
        self._ledger.withdraw(attempt.run.folder, self._me)
        if status is not None and os.path.isdir(attempt.folder):
            withdraw(attempt, status, reason)
        self._listener.ended(attempt.run)
        return True

    def _start(self, attempt: Attempt, gpus: list[str] | None, crowded: bool) -> None:
        env = _own_environment(self._secrets)
        if crowded:  # threads that spin while they wait would slow every job on shared cores
            env.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        arguments = [attempt.folder] if gpus is None else [attempt.folder, " ".join(gpus)]
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, KILL_NOW))
        try:
            with (attempt.path / "supervisor.txt").open("ab") as faults:
                supervisor = subprocess.Popen(
                    [sys.executable, "-P", "-m", "runyard.launch.supervisor", *arguments],
                    env=env,
                    cwd=self._home.path,
                    stdin=subprocess.DEVNULL,
                    stdout=faults,
                    stderr=faults,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self._supervisors[attempt.run] = supervisor
        self._ledger.pass_to(attempt.run.folder, ProcessId.of(supervisor.pid))
        self._listener.started(attempt.run)

    def _interrupt(self, number: int) -> None:
        if number != KILL_NOW:
            self._listener.stopping()
        for supervisor in self._supervisors.values():
            supervisor.send_signal(number)
        self._watched.clear()
        for lane in self._lanes.values():
            while lane.queued:
                self._drop(lane, "interrupted", "before it started")


def detach(launcher: Launcher, attempts: list[Attempt], watched: list[Run], secrets: Secrets) -> None:
    """Leave the queue's work to a process that no terminal owns."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(launcher.home), launcher.token],
        env=_own_environment(secrets),
        cwd=launcher.home,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    launcher.pass_to(process.pid)
    assert process.stdin is not None
    with process.stdin as orders:
        orders.write(" ".join(f"{attempt.run.id}/{attempt.number}" for attempt in attempts).encode() + b"\n")
        orders.write(" ".join(str(run.id) for run in watched).encode() + b"\n")


def _was_stopped(attempt: Attempt) -> bool:
    """Such a trial is queued again only if the user names it."""
    outcome = Attempt(attempt.run, attempt.number - 1).outcome()
    return outcome is not None and outcome.status == "stopped"


def _own_environment(secrets: Secrets) -> dict[str, str]:
    """For runyard's own processes, which start in the home: no path in it may be relative."""
    env = {**os.environ, **secrets.handover()}
    for name in ("RUNYARD_CACHE", "RUNYARD_QUEUE"):
        if env.get(name):
            env[name] = os.path.abspath(os.path.expanduser(env[name]))
    return env


def _serve(home: Path, token: str) -> None:
    pairs = [word.split("/") for word in sys.stdin.readline().split()]
    attempts = [Attempt(Run(home / run), int(number)) for run, number in pairs]
    watched = [Run(home / run) for run in sys.stdin.readline().split()]
    LocalQueue(Launcher(home, token), attempts, watched, Secrets.from_environment()).run(Listener())


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), sys.argv[2])
