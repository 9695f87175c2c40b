"""The folder that holds a project's runs: finding it, numbering runs, and naming them."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from runyard.base.errors import UserError, did_you_mean
from runyard.base.files import claim_file, revalidate, sync, temporary_name
from runyard.base.readers import restrict
from runyard.store import records
from runyard.store.privacy import readers_of_runs
from runyard.store.records import FORMAT, DamagedRecord, Request, RunRecord
from runyard.store.run import Attempt, Run
from runyard.store.sweeps import Sweep

MARKER = "runyard-home.json"
_NAMES = ("runs", "runyard-runs")
_SYNCS_AT_ONCE = 16


class NewRun(NamedTuple):
    record: RunRecord
    request: Request
    fill: Callable[[Path], None] | None = None  # adds to its folder before anyone sees it


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def find(cls) -> "Home":
        """`RUNYARD_HOME`, else the nearest home upward, else `./runs`, which is made when first needed."""
        if chosen := os.environ.get("RUNYARD_HOME"):
            return cls(Path(os.path.abspath(os.path.expanduser(chosen))))
        here = Path.cwd()
        candidates = (
            path for folder in (here, *here.parents) for path in (*map(folder.joinpath, _NAMES), folder)
        )
        if found := next((path for path in candidates if os.path.isfile(path / MARKER)), None):
            return cls(found)
        # `runs` may be the project's own, as it is TensorBoard's by default.
        usual = here / _NAMES[0]
        is_taken = usual.is_file() or any(usual.glob("[!.]*"))
        return cls(here / _NAMES[1] if is_taken and not (usual / MARKER).exists() else usual)

    @classmethod
    def of(cls, run: Run) -> "Home":
        return cls(run.path.parent)

    @property
    def is_in_project(self) -> bool:
        """Whether it has one of the names that a home gets beside the code."""
        return self.path.name in _NAMES

    def create(self) -> None:
        if (self.path / MARKER).exists():
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not any(self.path.iterdir()):
                claim_file(self.path / ".gitignore", b"*\n")
            claim_file(self.path / MARKER, records.encode({"format": FORMAT}))
        except OSError as error:
            raise UserError(
                f"cannot keep runs in {self.path}: {error.strerror}. "
                "Set RUNYARD_HOME to a folder that you can write to."
            ) from None

    def reserve_runs(self, count: int) -> list[int]:
        return _reserve(self.path, count)

    def reserve_tickets(self, count: int) -> list[int]:
        return _reserve(self.path / "tickets", count)

    def next_ticket(self) -> int:
        return _highest(self.path / "tickets") + 1

    def create_run(
        self, record: RunRecord, request: Request, fill: Callable[[Path], None] | None = None
    ) -> Attempt:
        return self.create_runs([NewRun(record, request, fill)])[0]

    def create_runs(self, runs: list[NewRun]) -> list[Attempt]:
        """Make reserved runs, queued. Each appears whole, and only once it is on the disk."""
        finals = [self.path / str(run.record.id) for run in runs]
        drafts = list(map(temporary_name, finals))
        readers = readers_of_runs([run.record for run in runs], self.path)
        written = []
        for (record, request, fill), draft, allowed in zip(runs, drafts, readers, strict=True):
            first = f"{draft}/{Attempt.folder_name(1)}"  # as text, since Paths would dominate a large sweep
            os.mkdir(draft)
            restrict(draft, allowed)
            os.mkdir(first)
            for folder, name, content in ((first, "request.json", request), (str(draft), "run.json", record)):
                with open(f"{folder}/{name}", "wb") as file:
                    file.write(records.encode(content))
                written += [file.name, folder]
            if fill is not None:
                fill(draft)
        _sync_all(written)
        for draft, final in zip(drafts, finals, strict=True):
            try:
                draft.rename(final)
            except OSError:
                if not final.exists():
                    raise
                raise UserError(f"{final} appeared while that run was being made; try again.") from None
        sync(self.path)
        return [Attempt(Run(final), 1) for final in finals]

    def create_sweep(self) -> Sweep:
        (number,) = _reserve(self.path / "sweeps", 1)
        sweep = Sweep(self.path, number)
        sweep.path.mkdir()
        return sweep

    def runs(self) -> list[Run]:
        """Oldest first."""
        folder = str(self.path)
        return [Run(f"{folder}/{number}") for number in _numbers(self.path)]

    def records(self) -> Iterable[tuple[Run, RunRecord]]:
        """The runs that can be read, oldest first."""
        for run in self.runs():
            with contextlib.suppress(DamagedRecord):
                yield run, run.record()

    def numbered(self, number: int) -> Run | None:
        folder = f"{self.path}/{number}"
        if not os.path.isdir(folder):
            revalidate(self.path)
        return Run(folder) if os.path.isdir(folder) else None

    def existing(self, numbers: Iterable[int]) -> list[Run]:
        return [run for number in numbers if (run := self.numbered(number))]

    def sweeps(self) -> list[Sweep]:
        found = (Sweep(self.path, number) for number in _numbers(self.path / "sweeps"))
        return [sweep for sweep in found if sweep.exists()]

    def sweep(self, reference: str) -> Sweep | None:
        """The sweep that a reference such as `s3` names, or None if it names none."""
        match = re.fullmatch(r"s([0-9]{1,18})", reference)
        return sweep if match and (sweep := Sweep(self.path, int(match[1]))).exists() else None

    def run(self, reference: str) -> Run:
        """The one run that a number, a name or `last` means."""
        found = self.select([reference])
        if len(found) > 1:
            numbers = ", ".join(str(run.id) for run in found[-10:])
            raise UserError(f"'{reference}' matches {len(found)} runs ({numbers}); give one number.")
        return found[0]

    def select(self, references: Iterable[str]) -> list[Run]:
        """The runs that numbers, names, `last`, ranges such as `3-7` and sweeps such as `s3` mean."""
        found = {run.id: run for reference in references for run in self._matching(reference)}
        return list(found.values())

    def _matching(self, reference: str) -> list[Run]:
        if re.fullmatch(r"[0-9]{1,18}", reference) and (run := self.numbered(int(reference))):
            return [run]
        if (sweep := self.sweep(reference)) and (trials := self.existing(sweep.record().runs)):
            return trials
        runs = self.runs()
        if not runs:
            raise UserError(f"there are no runs in {self.path} yet.")
        if reference == "last":
            return runs[-1:]
        if span := re.fullmatch(r"([0-9]{1,18})(?:-|\.\.)([0-9]{1,18})", reference):  # noqa: SIM102
            if within := [run for run in runs if int(span[1]) <= run.id <= int(span[2])]:
                return within
        names = {run: record.job.name for run, record in self.records()}
        if named := [run for run, name in names.items() if name == reference]:
            return named
        is_number = re.fullmatch(r"s?[0-9.-]+", reference)
        hint = (
            f"The last is {runs[-1].id}." if is_number else did_you_mean(reference, {*names.values(), "last"})
        )
        raise UserError(f"there is no run '{reference}' in {self.path}. {hint}")


def _numbers(folder: Path) -> list[int]:
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(int(name) for name in names if name.isascii() and name.isdigit() and name[0] != "0")


def _highest(folder: Path) -> int:
    return max([0, *_numbers(folder / ".numbers")[-1:], *_numbers(folder)[-1:]])


def _sync_all(paths: list[str]) -> None:
    """Many at once, so that they share the file system's commits."""
    from concurrent.futures import ThreadPoolExecutor

    shares = [paths[start::_SYNCS_AT_ONCE] for start in range(min(len(paths), _SYNCS_AT_ONCE))]
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
        list(pool.map(lambda share: list(map(sync, share)), shares))


def _reserve(folder: Path, count: int) -> list[int]:
    """Claim new numbers. The claims outlive what they number, so that none is ever used again."""
    claims = folder / ".numbers"
    claims.mkdir(parents=True, exist_ok=True)
    number = _highest(folder)
    reserved: list[int] = []
    while len(reserved) < count:
        number += 1
        with contextlib.suppress(FileExistsError):
            os.close(os.open(f"{claims}/{number}", os.O_CREAT | os.O_EXCL, 0o644))
            reserved.append(number)
    return reserved
