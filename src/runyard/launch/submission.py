"""Makes run folders and attempts, queued for one launcher."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from runyard.base.files import write_atomic
from runyard.launch.environment import describe_environment
from runyard.launch.inputs import Fingerprints
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.store import records
from runyard.store.home import Home
from runyard.store.launchers import Launcher
from runyard.store.records import Code, Request, RunRecord
from runyard.store.run import PATCH, Attempt, Run
from runyard.store.sweeps import Sweep


@dataclass
class Submission:
    """What one `run`, `resume` or `fork` has asked for."""

    home: Home
    secrets: Secrets
    attempts: list[Attempt] = field(default_factory=list)  # to start
    watched: list[Run] = field(default_factory=list)  # live under another launcher
    runs: list[Run] = field(default_factory=list)  # all whose ends make up the result
    sweeps: list[Sweep] = field(default_factory=list)
    _captured: dict[tuple[str, bool], tuple[Code, str]] = field(default_factory=dict)
    _launcher: Launcher | None = None

    def launcher(self) -> Launcher:
        """Registers this process in the home, which also keeps `gc` away from the snapshots that it makes."""
        if self._launcher is None:
            self.home.create()
            self._launcher = Launcher.register(self.home.path)
        return self._launcher

    def capture(self, job: Job, file: Path | None, *, in_place: bool) -> tuple[Code, str]:
        """Today's code and its uncommitted changes, taken once however many jobs share it."""
        from runyard.launch.capture import capture

        key = (job.directory, in_place)
        if key not in self._captured:
            self.launcher()
            self._captured[key] = capture(
                self.home, Path(job.directory), file, self.secrets, in_place=in_place
            )
        return self._captured[key]

    @functools.cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.home.path)

    def create(
        self, record: RunRecord, threads: int | None, patch: str, fill: Callable[[Path], None] | None = None
    ) -> Run:
        def fill_run(folder: Path) -> None:
            self._describe(record.job, patch, folder / Attempt.folder_name(1))
            if fill is not None:
                fill(folder)

        attempt = self.home.create_run(record, self._request(record, threads), fill_run)
        self.attempts.append(attempt)
        return attempt.run

    def requeue(self, last: Attempt, record: RunRecord, threads: int | None, patch: str) -> bool:
        """Queue the run again as `record` says. False if someone else just has."""
        attempt = last.claim_next(
            self._request(record, threads), functools.partial(self._describe, record.job, patch)
        )
        if attempt is not None:
            if record != attempt.run.record():
                attempt.run.write_record(record)
            self.attempts.append(attempt)
        return attempt is not None

    def _request(self, record: RunRecord, threads: int | None) -> Request:
        return Request(
            job=record.job,
            code=record.code,
            submitted=time.time(),
            launcher=self.launcher().token,
            threads=threads,
        )

    def _describe(self, job: Job, patch: str, attempt_folder: Path) -> None:
        records.write(attempt_folder / "environment.json", describe_environment(job, self.secrets))
        if patch:
            write_atomic(attempt_folder / PATCH, patch.encode())


def patch_of(attempt: Attempt) -> str:
    return attempt.patch_path.read_text(encoding="utf-8") if attempt.patch_path.exists() else ""
