"""Makes run folders and attempts, queued for one launcher."""

import contextlib
import functools
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Final

import msgspec

from runyard.base.errors import UserError
from runyard.base.files import link_or_copy, write_atomic
from runyard.base.places import cache_dir
from runyard.base.readers import restrict
from runyard.launch.backend.interface import Backend, Handover, backend_of
from runyard.launch.host.python_env import describe_environment, python_facts
from runyard.launch.job.prepare import Reads, check_runnable, recipe_data
from runyard.launch.notices import delivery
from runyard.launch.project.fingerprints import Fingerprints, named_paths, secret_fingerprint
from runyard.spec.job import Job
from runyard.spec.secrets import MARKER, Secrets
from runyard.spec.target import Target
from runyard.store import records
from runyard.store.cleanup import share_cache
from runyard.store.home import Home, NewRun
from runyard.store.launchers import Launcher
from runyard.store.pins import Pins
from runyard.store.privacy import readers_of_run
from runyard.store.records import Code, Environment, Request, RunRecord
from runyard.store.run import PATCH, Attempt, Run
from runyard.store.sweeps import Sweep


class Submission:
    """What one `run`, `resume` or `fork` has asked for."""

    def __init__(self, home: Home, secrets: Secrets, target: Target, terminal: str | None = None) -> None:
        self.home: Final = home
        self.secrets: Final = secrets
        self.target: Final = target
        self.terminal: Final = terminal
        self._attempts: list[Attempt] = []
        self._watched: list[Run] = []
        self._runs: list[Run] = []
        self._sweeps: list[Sweep] = []
        self._captured: dict[tuple[str, bool], tuple[Code, str]] = {}
        self._surroundings: dict[str, str] = {}
        self._images: set[str] = set()
        self._launcher: Launcher | None = None

    @property
    def attempts(self) -> Sequence[Attempt]:
        """Those to start."""
        return self._attempts

    @property
    def runs(self) -> Sequence[Run]:
        """All whose ends make up the result."""
        return self._runs

    @property
    def sweeps(self) -> Sequence[Sweep]:
        return self._sweeps

    def add_attempts(self, attempts: Iterable[Attempt]) -> None:
        """Those that another machine has queued for it."""
        self._attempts += attempts

    def add_runs(self, runs: Iterable[Run]) -> None:
        self._runs += runs

    def watch(self, runs: Iterable[Run]) -> None:
        """Wait for these too, which are live under another launcher."""
        self._watched += runs

    def add_sweep(self, sweep: Sweep) -> None:
        self._sweeps.append(sweep)

    def create_sweep(self) -> Sweep:
        sweep = self.home.create_sweep()
        self.add_sweep(sweep)
        return sweep

    def launcher(self) -> Launcher:
        """Registers this process in the home, which also keeps `gc` away from the snapshots that it makes."""
        if self._launcher is None:
            self.home.create()
            self._launcher = Launcher.register(self.home.path)
        return self._launcher

    def capture(self, job: Job, file: Path | None, *, in_place: bool) -> tuple[Code, str]:
        """Today's code and its uncommitted changes, taken once however many jobs share it."""
        from runyard.launch.project.capture import capture

        key = (job.directory, in_place)
        if key not in self._captured:
            self.launcher()
            self._captured[key] = capture(
                self.home, Path(job.directory), file, self.secrets, in_place=in_place, named=named_paths(job)
            )
        return self._captured[key]

    @functools.cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.home.path)

    @functools.cached_property
    def backend(self) -> Backend:
        return backend_of(self.target)

    def check(self, job: Job) -> None:
        """Refuse what cannot run on the target, and pull its image while there is a network."""
        self.backend.check(job)
        if job.resources.launcher == "srun" and job.resources.nodes > 1 and self.target.backend != "slurm":
            raise UserError(
                f"{job.name} starts its own tasks on several nodes, which needs Slurm. Add --on slurm."
            )
        check_runnable(job, self.secrets)
        if job.recipe or job.image:
            share_cache(cache_dir(), self.home)
        if job.image and self.target.container and job.image not in self._images:
            from runyard.launch.job.containers import prepare_image

            prepare_image(job, self.target)
            self._images.add(job.image)

    def recipe_data(
        self,
        jobs: list[Job],
        *,
        code_of: Run | None,
        continuing: Run | None,
        at: str | None = None,
        held: Sequence[Pins] = (),
    ) -> list[Reads]:
        """Prepare the data on this machine for jobs that run on the target."""
        elsewhere = not self.target.is_local
        return recipe_data(
            jobs, self.secrets, held=held, code_of=code_of, continuing=continuing, at=at, elsewhere=elsewhere
        )

    def environment(self, job: Job) -> Environment:
        return describe_environment(job, self.secrets, self.target.python)

    def surroundings(self, job: Job) -> str:
        """Equal for jobs that find the same Python, packages, target, secrets and named variables."""
        names = MARKER.findall(msgspec.json.encode(job).decode())
        if (key := repr((job.recipe, job.command, job.directory, job.env, names))) not in self._surroundings:
            self._surroundings[key] = self._digest(job, names)
        return self._surroundings[key]

    def _digest(self, job: Job, names: list[str]) -> str:
        values = [self.secrets.values.get(name) for name in names]
        values += map(os.environ.get, re.findall(r"\$\{*(\w+)", repr((job.command, job.env))))
        hidden = any(values) and secret_fingerprint(ascii(values))
        facts = (*python_facts(self.environment(job)), self.target, hidden)
        return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()

    def threads_for(self, job: Job, trials: int = 1, parallel: int | None = None) -> int | None:
        return self.backend.threads_for(job, trials, parallel)

    def handover(self) -> Handover:
        delivery.remember(self.secrets)
        return Handover(
            self.home, self.launcher(), [*self._attempts], [*self._watched], self.secrets, self._cluster_env()
        )

    def _cluster_env(self) -> dict[str, str]:
        """What a job on another host inherits. It finds the downloads and data in this process's cache."""
        settings = {
            "RUNYARD_CACHE": str(cache_dir()),
            "RUNYARD_OFFLINE": os.environ.get("RUNYARD_OFFLINE", "1"),
        }
        return {**os.environ, **self.secrets.handover(), **settings}

    def create_all(
        self, wanted: list[tuple[RunRecord, int | None]], patch: str, fill: Callable[[int, Path], None]
    ) -> list[Run]:
        """From records and their thread counts. Files that are the same in many runs are written once."""
        written: dict[str, list[Path]] = {}

        def fill_run(record: RunRecord, folder: Path) -> None:
            job, first = record.job, Attempt.folder_name(1)
            if (kind := repr((job.recipe, job.command, job.directory, job.env))) in written:
                for path in written[kind]:
                    link_or_copy(path, f"{folder}/{first}/{path.name}")
            else:
                written[kind] = self._describe(job, patch, folder / first)
            fill(record.id, folder)

        attempts = self.home.create_runs(
            [
                NewRun(record, self._request(record, threads), functools.partial(fill_run, record))
                for record, threads in wanted
            ]
        )
        self._attempts += attempts
        return [attempt.run for attempt in attempts]

    def requeue(self, last: Attempt, record: RunRecord, threads: int | None, patch: str) -> bool:
        """Queue the run again as `record` says. False if someone else just has."""

        def fill(folder: Path) -> None:
            self._describe(record.job, patch, folder)

        with contextlib.suppress(PermissionError):  # a colleague's run
            restrict(last.run.path, readers_of_run(record, self.home.path))
        attempt = last.claim_next(self._request(record, threads), fill)
        if attempt is not None:
            if record != attempt.run.record():
                attempt.run.write_record(record)
            self._attempts.append(attempt)
        return attempt is not None

    def _request(self, record: RunRecord, threads: int | None) -> Request:
        return Request(
            job=record.job,
            code=record.code,
            submitted=time.time(),
            launcher=self.launcher().token,
            threads=threads,
            target=self.target,
            terminal=self.terminal,
        )

    def _describe(self, job: Job, patch: str, attempt_folder: Path) -> list[Path]:
        """Returns the files written."""
        paths = [attempt_folder / "environment.json", attempt_folder / PATCH]
        records.write(paths[0], self.environment(job))
        if patch:
            write_atomic(paths[1], patch.encode())
        return paths if patch else paths[:1]


def patch_of(attempt: Attempt) -> str:
    return attempt.patch_path.read_text(encoding="utf-8") if attempt.patch_path.exists() else ""
