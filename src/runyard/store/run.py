"""A run's folder and the attempts inside it."""

import functools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from runyard.base.errors import RunyardError
from runyard.base.files import claim_file, claim_folder, link_or_copy, revalidate, temporary_name
from runyard.store import records
from runyard.store.records import (
    FORMAT,
    Environment,
    Incident,
    Labels,
    Outcome,
    Request,
    RunRecord,
    Start,
    Training,
)

_ATTEMPT = "attempt-"
ATTEMPT_VARIABLE = "RUNYARD_ATTEMPT"  # every process of a job inherits its attempt's folder in this
PATCH = "uncommitted.patch"


class Superseded(RunyardError):
    """A newer attempt has taken the run over, so this one must write nothing more."""


class Run:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.fspath(folder)  # as text, since building Paths would dominate a long listing
        self.id = int(self.folder.rpartition("/")[2])

    @functools.cached_property
    def path(self) -> Path:
        return Path(self.folder)

    @property
    def output_dir(self) -> Path:
        return self.path / "output"

    @property
    def work_dir(self) -> Path:
        return self.path / "work"

    def record(self) -> RunRecord:
        record = records.require(f"{self.folder}/run.json", RunRecord)
        if record.format > FORMAT:
            raise records.DamagedRecord(f"run {self.id} was written by a newer runyard; upgrade to read it.")
        return record

    def is_ours(self) -> bool:
        """A home may hold the user's own numbered folders, and Sacred's even have a `run.json`."""
        try:
            return any(self.path.glob(f"{_ATTEMPT}*/request.json")) or self.record() is not None
        except records.DamagedRecord:
            return False

    def write_record(self, record: RunRecord) -> None:
        records.write(self.path / "run.json", record)

    def labels(self) -> Labels | None:
        return records.read_if_whole(f"{self.folder}/labels.json", Labels)

    def attempts(self) -> list["Attempt"]:
        """Oldest first. Attempt 0 exists only in a fork, and holds the checkpoint that it inherited."""
        return self.attempts_among(os.listdir(self.folder))

    def attempts_among(self, names: list[str]) -> list["Attempt"]:
        suffixes = (name[len(_ATTEMPT) :] for name in names if name.startswith(_ATTEMPT))
        return [Attempt(self, number) for number in sorted(int(text) for text in suffixes if text.isdigit())]

    def latest(self) -> "Attempt":
        if not (attempts := self.attempts()):
            raise records.DamagedRecord(f"{self.folder} holds no attempt.")
        return attempts[-1]


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try at a run. It writes only in its own folder, so a stale one can damage nothing."""

    run: Run
    number: int

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> "Attempt":
        path = Path(folder)
        return cls(Run(path.parent), int(path.name.removeprefix(_ATTEMPT)))

    @staticmethod
    def folder_name(number: int) -> str:
        return f"{_ATTEMPT}{number}"

    @property
    def folder(self) -> str:
        return f"{self.run.folder}/{_ATTEMPT}{self.number}"

    @property
    def path(self) -> Path:
        return Path(self.folder)

    @property
    def log_path(self) -> Path:
        return self.path / "log.txt"

    @property
    def patch_path(self) -> Path:
        return self.path / PATCH

    @property
    def changed_data_path(self) -> Path:
        return self.path / "changed-data.json"

    @property
    def edited_code_path(self) -> Path:
        return self.path / "edited-code.json"

    def edited_code(self) -> list[str]:
        """The recorded files that were edited while the job ran, if it had a way to run the edit."""
        return records.read_if_whole(self.edited_code_path, list[str]) or []

    def changed_data(self) -> list[str]:
        """The files outside the snapshot that changed between submission and start, or were sent anew."""
        paths = (self.changed_data_path, self.resent_data_path)
        return sorted({name for path in paths for name in records.read_if_whole(path, list[str]) or []})

    @property
    def resent_data_path(self) -> Path:
        return self.path / "resent-data.json"

    @property
    def data_checked_path(self) -> Path:
        return self.path / "data-checked.json"

    def is_data_checked(self) -> bool:
        """False while files remain that `changed_data` has yet to cover."""
        path = self.data_checked_path
        return not path.exists() or bool(records.read_if_whole(path, bool))

    @property
    def environment_path(self) -> Path:
        return self.path / "environment.json"

    @property
    def heartbeat_path(self) -> Path:
        return self.path / "heartbeat"

    @property
    def cancel_path(self) -> Path:
        """Whoever wants the attempt cancelled creates this file, which reaches any host."""
        return self.path / "cancel"

    @property
    def stopping_path(self) -> Path:
        """The supervisor creates this file when it wants the job to stop."""
        return self.path / "stopping"

    @property
    def failure_path(self) -> Path:
        """The worker leaves the reason for a failure here, for the outcome."""
        return self.path / "failure.json"

    @property
    def incident_path(self) -> Path:
        return self.path / "incident.json"

    @property
    def outcome_path(self) -> Path:
        return self.path / "outcome.json"

    @property
    def hostfile_path(self) -> Path:
        return self.path / "hostfile"

    def log_of(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.txt" if rank else self.log_path

    def failure_of(self, rank: int) -> Path:
        return self.path / f"failure-{rank}.json" if rank else self.failure_path

    def rank_logs(self) -> dict[int, Path]:
        """The logs that exist, in order of rank."""
        numbers = (path.stem.removeprefix("rank-") for path in self.path.glob("rank-*.txt"))
        ranks = sorted({0, *(int(number) for number in numbers if number.isdecimal())})
        return {rank: self.log_of(rank) for rank in ranks if self.log_of(rank).exists()}

    def node_path(self, node: int) -> Path:
        """The folder that only that node's supervisor writes in."""
        return self.path / f"node-{node}"

    def incident(self) -> Incident | None:
        return records.read_if_whole(self.incident_path, Incident)

    def request(self) -> Request:
        return records.require(f"{self.folder}/request.json", Request)

    def environment(self) -> Environment | None:
        return records.read_if_whole(f"{self.folder}/environment.json", Environment)

    def start(self) -> Start | None:
        return records.read(f"{self.folder}/start.json", Start)

    def training(self) -> Training | None:
        return records.read_if_whole(f"{self.folder}/training.json", Training)

    def outcome(self) -> Outcome | None:
        return records.read(f"{self.folder}/outcome.json", Outcome)

    def claim_start(self, start: Start) -> bool:
        return claim_file(self.path / "start.json", records.encode(start))

    def write_training(self, training: Training) -> None:
        self.ensure_newest()
        records.write(self.path / "training.json", training)

    def write_outcome(self, outcome: Outcome) -> None:
        records.write(self.outcome_path, outcome)

    def claim_next(self, request: Request, fill: Callable[[Path], None] | None = None) -> "Attempt | None":
        """Queue the attempt after this one, with what `fill` adds. None means that someone else just did."""
        following = Attempt(self.run, self.number + 1)
        draft = temporary_name(following.path)
        draft.mkdir()
        records.write(draft / "request.json", request)
        if fill is not None:
            fill(draft)
        return following if claim_folder(draft, following.path) else None

    def claim_repeat(self, *, is_retry: bool, start: Start | None = None) -> "Attempt | None":
        """Queue this attempt's request again. With `start`, it belongs to that supervisor from the first."""

        def fill(folder: Path) -> None:
            if start is not None:
                records.write(folder / "start.json", start)
            for name in ("environment.json", PATCH):
                if (self.path / name).exists():
                    link_or_copy(self.path / name, folder / name)

        request = self.request()
        used = request.retries_used + is_retry
        return self.claim_next(
            msgspec.structs.replace(request, submitted=time.time(), retries_used=used), fill
        )

    def is_newest(self) -> bool:
        return not os.access(f"{self.run.folder}/{self.folder_name(self.number + 1)}", os.F_OK)

    def ensure_newest(self) -> None:
        revalidate(self.run.folder)
        if not self.is_newest():
            raise Superseded(f"attempt {self.number + 1} has taken over run {self.run.id}; this one stops.")


def counted_steps(attempts: list[Attempt]) -> list[float]:
    """For each attempt, the last step that still counts: a later one redid whatever came after."""
    limits, limit = [], float("inf")
    for attempt in reversed(attempts):
        limits.append(limit)
        if (training := attempt.training()) is not None:
            limit = min(limit, training.start_step)
    return limits[::-1]
