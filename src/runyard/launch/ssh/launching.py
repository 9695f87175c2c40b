"""On the other machine: carries out a `run`, `resume` or `fork`, at most once for each token."""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from runyard.base.errors import UserError
from runyard.launch.backend.cancel import withdraw_unsubmitted
from runyard.launch.backend.interface import refresh
from runyard.launch.job.variables import SOURCE
from runyard.launch.ssh.messages import Fork, Receipt, Reserve, Resume, Start, Submit
from runyard.launch.submit.fork import fork_run
from runyard.launch.submit.pending import PendingJobs
from runyard.launch.submit.resume import ResumeOptions
from runyard.launch.submit.resume_sweep import resume_all
from runyard.launch.submit.run import submit
from runyard.launch.submit.submission import Submission
from runyard.plan.blueprint import Blueprint
from runyard.plan.overrides import Override
from runyard.plan.planner import Group
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.spec.target import SshSettings, Target
from runyard.spec.values import from_json
from runyard.store import records
from runyard.store.home import Home
from runyard.store.launchers import Launcher
from runyard.store.records import Code
from runyard.store.repair import repaired
from runyard.store.run import Run
from runyard.store.sweeps import Sweep

Ask = Callable[[Reserve], list[int]]


class _Counterpart(Home):
    """A home whose numbers, and whose `last`, are the laptop's."""

    def __init__(self, path: Path, ask: Ask, meanings: dict[str, int]) -> None:
        super().__init__(path)
        self._ask, self._meanings = ask, meanings

    def reserve_runs(self, count: int) -> list[int]:
        if not count:
            return []
        numbers = self._ask(Reserve(runs=count, above=max((run.id for run in self.runs()), default=0)))
        (claims := self.path / ".numbers").mkdir(exist_ok=True)
        (claims / str(numbers[-1])).touch()  # what a job submits here is numbered after them
        return numbers

    def create_sweep(self) -> Sweep:
        (number,) = self._ask(Reserve(sweeps=1, above=max((one.number for one in self.sweeps()), default=0)))
        sweep = Sweep(self.path, number)
        sweep.path.mkdir(parents=True)
        return sweep

    def _matching(self, reference: str) -> list[Run]:
        return super()._matching(str(self._meanings.get(reference, reference)))


class _Received(Submission):
    def __init__(self, home: Home, secrets: Secrets, request: Submit) -> None:
        super().__init__(home, secrets, _seen_from_here(request.target))
        self._sent = request.captured

    def capture(self, job: Job, file: Path | None, *, in_place: bool) -> tuple[Code, str]:
        return self._sent.get(job.directory) or super().capture(job, file, in_place=in_place)

    def check(self, job: Job) -> None:
        super().check(job)
        found = {} if job.needs else self.fingerprints.of_inputs(job)
        if missing := [entry for entry, fingerprint in found.items() if not fingerprint]:
            raise UserError(
                f"{job.name}: its input {missing[0]} is on neither machine. The target's `paths` can name "
                "data that is already on the remote machine."
            )


def launch(base: Path, home: Home, request: Submit, ask: Ask) -> Receipt:
    """Once it has its numbers it needs no link, so a cut leaves runs that are submitted or are withdrawn."""
    turn, receipt_path = Launcher(base, request.token), base / "receipts" / f"{request.token}.json"
    while turn.is_alive():  # the agent of a link that was cut
        time.sleep(0.2)
    if (receipt := records.read(receipt_path, Receipt)) is not None:
        return replace(receipt, is_repeat=True)
    for path in (turn.path, receipt_path):
        path.parent.mkdir(exist_ok=True)
    turn.pass_to(os.getpid())
    os.environ.update(request.env)
    os.chdir(request.cwd)
    secrets = Secrets({**Secrets.from_environment().values, **request.secrets})
    submission = _Received(_Counterpart(home.path, ask, request.meanings), secrets, request)
    try:
        refresh(home)
        _queue(submission, request.order, ask)
        handover = submission.handover()
        receipt = Receipt(
            attempts=[(attempt.run.id, attempt.number) for attempt in handover.attempts],
            runs=[run.id for run in submission.runs],
            watched=[run.id for run in handover.watched],
            sweeps=[sweep.number for sweep in submission.sweeps],
        )
        records.write(receipt_path, receipt)
        submission.backend.submit(handover)
        return receipt
    except BaseException as error:
        is_cut = isinstance(error, EOFError | TimeoutError | BrokenPipeError)
        for attempt in submission.attempts:
            with contextlib.suppress(OSError):  # then it is lost, as soon as this process has ended
                withdraw_unsubmitted(attempt, "the link was cut" if is_cut else secrets.scrub(str(error)))
        raise
    finally:
        turn.retire()


def _queue(submission: Submission, order: Start | Resume | Fork, ask: Ask) -> None:
    home = submission.home
    if isinstance(order, Start):
        submit(submission, _pending(order), in_place=order.in_place)
        return
    overrides = [Override(key, from_json(value)) for key, value in order.overrides]
    if isinstance(order, Fork):
        options = {"current_code": order.current_code, "with_files": order.with_files}
        fork_run(submission, home.run(str(order.parent)), overrides, order.words, at=order.at, **options)
        return
    sweeps = [Sweep(home.path, number) for number in order.sweeps]
    numbers = [*order.runs, *(number for sweep in sweeps for number in sweep.record().runs)]
    ask(Reserve(again=[*map(str, numbers), *(sweep.label for sweep in sweeps)]))
    runs = repaired(home.run(str(number)) for number in order.runs)
    resuming = ResumeOptions(overrides, order.current_code, order.force)
    resume_all(submission, runs, sweeps, resuming, order.max_trials, order.added)


def _pending(order: Start) -> list[PendingJobs]:
    made: list[PendingJobs] = []
    for item in order.pending:
        needs: dict[str, list[PendingJobs | int]] = {
            name: [need if need > 0 else made[-1 - need] for need in found]
            for name, found in item.needs.items()
        }
        group = Group(Blueprint.from_json(item.blueprint), from_json(item.trials), item.jobs)
        made.append(PendingJobs(group, item.file, reuses=item.reuses, needs=needs))
    return made


def _seen_from_here(target: Target) -> Target:
    """This process has had the setup, and is the target's Python. A node repeats the setup."""
    setup = [] if target.backend == "local" else list(target.setup)
    if setup or target.backend == "ray":  # whose processes start in Ray's own environment
        setup.append(f'export PYTHONPATH={shlex.quote(os.environ[SOURCE])}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    if setup and target.python:
        setup.append(f'export PATH={shlex.quote(os.path.dirname(sys.executable))}:"$PATH"')
    return replace(target, ssh=SshSettings(), python=None, setup=setup)
