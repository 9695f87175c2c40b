"""Starts a supervisor for each queued attempt when its turn and its resources come."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from runyard.base.processes import ProcessId
from runyard.base.units import count
from runyard.launch.backend.cancel import withdraw
from runyard.launch.backend.interface import Listener
from runyard.launch.backend.queue import Queue, Subqueue
from runyard.launch.host.machine import this_machine
from runyard.launch.host.signals import KILL_NOW, STOP_SIGNALS
from runyard.launch.local.reservations import Entry, Reservations
from runyard.spec.secrets import Secrets
from runyard.store.launchers import Launcher
from runyard.store.records import DamagedRecord, RunRecord
from runyard.store.run import Attempt, Run
from runyard.store.status import state_of


class LocalQueue(Queue):
    def __init__(
        self, launcher: Launcher, attempts: list[Attempt], watched: list[Run], secrets: Secrets
    ) -> None:
        super().__init__(launcher, attempts, watched)
        self._secrets = secrets
        self._machine = this_machine()
        self._reservations = Reservations(self._machine)
        self._me = ProcessId.own()
        self._supervisors: dict[Run, subprocess.Popen[bytes]] = {}
        self._blocked: set[bool] = set()  # whether the jobs that found no room in this round wanted a GPU

    def _start(self, attempt: Attempt, record: RunRecord, subqueue: Subqueue) -> bool:
        job = record.job
        gpus = self._machine.gpus_for(job, is_trial=_stems_from_trial(record, self._launcher.home))
        if (wants_gpu := gpus > 0) in self._blocked:
            return False
        wanted = Entry(
            run=attempt.run.folder,
            attempt=attempt.number,
            owner=self._me,
            cpus=self._machine.cpus_for(job, subqueue.parallel),
            gpus=gpus,
            memory=job.resources.memory or 0,
        )
        devices, others = self._reservations.acquire(wanted)
        if devices is None:
            self._blocked.add(wants_gpu)
            if not self._supervisors:
                reason = "for other runs on this machine to free what it needs"
                if gpus and job.resources.gpus is None:
                    reason += f". Without resources.gpus it takes {count(gpus, 'GPU')}"
                self._listener.waiting(attempt.run, reason)
            return False
        self._spawn(attempt, devices if devices or job.resources.gpus == 0 else None, crowded=others > 0)
        return True

    def _spawn(self, attempt: Attempt, gpus: list[str] | None, crowded: bool) -> None:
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
                    cwd=self._launcher.home,
                    stdin=subprocess.DEVNULL,
                    stdout=faults,
                    stderr=faults,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self._supervisors[attempt.run] = supervisor
        self._reservations.pass_to(attempt.run.folder, ProcessId.of(supervisor.pid))

    def _finished(self) -> list[Run]:
        ended = [run for run, supervisor in self._supervisors.items() if supervisor.poll() is not None]
        for run in ended:
            code = self._supervisors.pop(run).returncode
            if os.path.isdir(run.folder) and state_of(run).status == "queued":
                attempt = run.latest()
                if attempt.request().launcher == self._launcher.token:
                    withdraw(attempt, "failed", f"its supervisor exited with code {code} at once")
        return ended

    def _send(self, number: int) -> None:
        for supervisor in self._supervisors.values():
            supervisor.send_signal(number)

    def _end_round(self) -> None:
        self._blocked.clear()

    def _forget(self, attempt: Attempt) -> None:
        self._reservations.withdraw(attempt.run.folder, self._me)


def _stems_from_trial(record: RunRecord, home: Path) -> bool:
    """A trial's fork gets as many GPUs as the trial, since their number can change a script's batch."""
    with contextlib.suppress(OSError, DamagedRecord):  # a parent may have been removed
        while record.trial is None and record.parent is not None and record.parent.id < record.id:
            record = Run(home / str(record.parent.id)).record()
    return record.trial is not None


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
    with process.stdin as pipe:
        pipe.write(" ".join(f"{attempt.run.id}/{attempt.number}" for attempt in attempts).encode() + b"\n")
        pipe.write(" ".join(str(run.id) for run in watched).encode() + b"\n")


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
