"""Runs a job's trackers in a process beside it, so that nothing they do can stop the job."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Self

import msgspec

from runyard.launch.trackers import Report
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.spec.template import env_of
from runyard.store.run import Attempt
from runyard.store.status import state_of

_FLUSH_SECONDS = 60.0
_LOG = "trackers.txt"


def lacking(tracker: str) -> str | None:
    """Why a tracker cannot be used here. Each has a package and an extra of its own name."""
    return None if find_spec(tracker) else f"tracking with {tracker} needs its package: pip install {tracker}"


def send_afterwards(attempt: Attempt, job: Job, names: Sequence[str], secrets: Secrets) -> Report:
    # What is set now wins over the job's variables, so that a run which was tracked offline can be sent.
    own = {name: value for name, value in _variables(job).items() if name not in os.environ}
    process = _start(attempt, names, {**os.environ, **secrets.reveal(own)})
    return _finish(process, attempt, state_of(attempt.run).status, seconds=None)


class Trackers:
    """Mirrors an attempt for as long as the `with` block lasts."""

    def __init__(self, attempt: Attempt, job: Job, say: Callable[[str], None]) -> None:
        self._attempt, self._job, self._say = attempt, job, say
        self.status = "failed"  # until the job is known to have ended otherwise
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def __enter__(self) -> Self:
        for problem in filter(None, map(lacking, self._job.track)):
            self._warn(problem)
        try:
            if names := [name for name in self._job.track if not lacking(name)]:
                self._process = _start(self._attempt, names, {**os.environ, **_variables(self._job)})
        except OSError as error:
            self._warn(f"the trackers could not start: {error.strerror}")
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            for problem in _finish(self._process, self._attempt, self.status, _FLUSH_SECONDS).problems:
                self._warn(problem)

    def _warn(self, problem: str) -> None:
        self._say(f"warning: {problem}. `runyard track {self._attempt.run.id}` sends the run afterwards.")


def _variables(job: Job) -> dict[str, str]:
    return {name: value for name, value in env_of(job).items() if name.startswith("WANDB_")}


def _start(attempt: Attempt, names: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    with (attempt.path / _LOG).open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "runyard.launch.trackers", attempt.folder, *dict.fromkeys(names)],
            env=env,
            cwd=attempt.path,
            stdin=subprocess.PIPE,  # it follows the run until it reads the run's status here
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )


def _finish(process: subprocess.Popen[bytes], attempt: Attempt, status: str, seconds: float | None) -> Report:
    try:
        return msgspec.json.decode(process.communicate(status.encode(), seconds)[0], type=Report)
    except subprocess.TimeoutExpired as error:
        return Report(problems=[f"the trackers had not finished {error.timeout:g} s after the job"])
    except msgspec.DecodeError:
        return Report(problems=[f"the trackers' process ended early; see {attempt.path / _LOG}"])
    finally:
        process.kill()
        process.wait()
