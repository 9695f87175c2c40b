"""The JSON files of a run folder, as types. docs/run-folder.md describes the layout."""

import errno
import functools
import os
import re
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from runyard.base.console import notice
from runyard.base.errors import RunyardError
from runyard.base.files import write_atomic
from runyard.base.processes import ProcessId
from runyard.spec.earlier import as_it_ran
from runyard.spec.job import Job
from runyard.spec.target import LOCAL, Target, in_sections

FORMAT = 1

Ending = Literal["done", "failed", "interrupted", "cancelled", "stopped"]
Status = Literal["queued", "running", "lost"] | Ending
IncidentKind = Literal["exit", "hang", "file-system", "node", "link", "interface", "home", "versions"]
Cause = Literal["", "cancel", "signal", "time", "unsubmitted", "unstarted"] | IncidentKind
"""Why an attempt was cut short. A cluster never got an `unsubmitted` one; an `unstarted` one was queued."""
Failure = Literal[
    "", "code", "signal", "program", "leftover", "need", "time", "silence", "disk", "memory", "diverged"
]
"""What failed an attempt, where that is known. docs/run-folder.md explains each."""
Values = dict[str, int | float | None]
"""Metric values. JSON has no NaN or infinity, so those are stored as null."""


class DamagedRecord(RunyardError):
    pass


class Record(msgspec.Struct):
    """Something stored as JSON. A field added later needs a default, so that older files still open."""


class Code(Record, kw_only=True):
    """The project that a job runs."""

    root: str
    snapshot: str | None  # None runs in place
    sources: str | None = None  # in place: a snapshot of the source files, only to be compared
    digest: str | None = None  # of the snapshot without the job file, whose settings count apart
    commit: str | None = None
    branch: str | None = None
    dirty: bool = False

    @property
    def stored(self) -> str | None:
        return self.snapshot or self.sources


class Parent(Record, kw_only=True):
    id: int
    step: int | None = None  # None for a fork that starts afresh


class Trial(Record, kw_only=True):
    sweep: int
    slot: int
    values: dict[str, Any] | None  # None until an adaptive slot has started


class RunRecord(Record, kw_only=True):
    """`run.json`. Whoever claims the newest attempt keeps `job` and `code` current."""

    format: int = FORMAT
    id: int
    created: float
    job: Job
    code: Code | None = None  # None for a built-in recipe, whose code is runyard's own
    data: dict[str, str] = {}  # a fingerprint for each input
    weights: dict[str, str] = {}  # a checksum for each setting that names starting weights
    revisions: dict[str, str] = {}  # the commit of each Hugging Face model
    identity: str = ""  # equal for runs that can stand in for each other; empty if that is not known
    file: str | None = None
    parent: Parent | None = None
    files_of: int | None = None  # the run among copies of whose files it starts
    trial: Trial | None = None
    needs: dict[str, list[int]] = {}  # the runs behind each entry of the job's `needs`

    def __post_init__(self) -> None:
        self.job = as_it_ran(self.job)


class Request(Record, kw_only=True):
    """`request.json`: what an attempt is to run."""

    job: Job
    code: Code | None = None
    submitted: float
    launcher: str  # names a file in the home's `launchers` folder
    threads: int | None = None  # of each rank; None leaves the choice to the supervisor or the program
    target: Target = LOCAL
    terminal: str | None = None  # the device that an interactive job reads and prints to
    retries_used: int = 0

    def __post_init__(self) -> None:
        self.job = as_it_ran(self.job)

    @property
    def retries_left(self) -> int:
        return max(0, self.job.retries - self.retries_used)


class Python(Record, kw_only=True):
    python: str  # its version
    interpreter: str
    packages: dict[str, str]
    origins: dict[str, str] = {}  # of those from no index: an editable folder, a commit or a digest
    path: list[str] = []  # the folders that it imports from
    stamp: tuple[int, int] = (0, 0)  # the interpreter's size and modification time

    def fields(self) -> dict[str, Any]:
        """Without those of a subclass."""
        return {name: getattr(self, name) for name in Python.__struct_fields__}


class Library(Record, kw_only=True):
    """A module or package that a job loaded, which is neither in its snapshot nor as it was installed."""

    name: str
    place: str
    commit: str | None = None
    digest: str  # empty if it is not known


class Environment(Python, kw_only=True):
    """`environment.json`: the Python that is expected at submission, and then the one that ran the code."""

    runyard: str
    secrets: list[str] = []  # the names of the secret variables that were set
    has_run: bool = False  # whether the job was seen to start this Python
    others: list[Python] = []  # that it started too
    submitted: Python | None = None  # what was expected, where that differs
    libraries: list[Library] = []
    imported: list[str] = []  # the places of the installed packages that it loaded
    doubts: list[str] = []  # why this may not be all that ran
    is_whole: bool = False  # whether the job was watched to its end

    @property
    def expected(self) -> Python:
        return self.submitted or Python(**self.fields())


class Start(Record, kw_only=True):
    """`start.json`. Creating it is the claim that lets one supervisor, and no other, run the attempt."""

    supervisor: ProcessId
    time: float
    threads: int | None = None
    gpus: list[str] | None = None
    hardware: dict[str, Any] = {}
    allocation: str = ""  # tells its nodes from those of a second submission


class Training(Record, kw_only=True):
    """`training.json`, which the trainer writes before its first metric or checkpoint."""

    start_step: int  # earlier attempts' metrics and checkpoints past this step no longer count
    total_steps: int
    choices: dict[str, Any] = {}  # the thread count, and what each `auto` became
    inexact: list[str] = []  # why the run's bits may differ from an unbroken run's


class Complaint(Record):
    """`failure.json`: why a recipe's rank gave up, in its own words."""

    message: str
    failure: Failure


_WORDS_OF_0_1_0: dict[Failure, str] = {
    "time": "time limit",
    "silence": "printed and logged nothing",
    "disk": "No space left on device|Disk quota exceeded|File too large",
    "memory": "^out of memory",
    "diverged": "^training diverged",
    "need": r"^it needs .*, and run (\d+) is",
    "program": "^could not start",
    "signal": "^killed by",
    "code": "^exit code",
}


class Outcome(Record, kw_only=True):
    """`outcome.json`: how an attempt ended."""

    status: Ending
    exit_code: int | None = None  # 128 + N after signal N; None if no process ran
    reason: str = ""  # for people; code goes by the next four
    cause: Cause = ""
    failure: Failure | None = None  # None only in a file of 0.1.0, until it is read
    signal: str = ""  # the name of the one that killed or interrupted it
    needed: int | None = None  # the run whose ending kept this one from starting
    time: float
    seconds: float = 0.0
    metrics: Values | None = None  # the run's last values, so that listing reads no history
    oom_kills: int = 0  # by the kernel, in the control group of the rank that failed
    wrote: dict[str, str] = {}  # the inputs that changed while it waited or ran, with their new fingerprints
    libraries: str | None = None  # a digest of all the run's, so that a table reads no more; "" for none
    needs: dict[int, str] = {}  # for each run that a command needs, a digest of the files that it got
    products: dict[str, tuple[int, str]] = {}  # what a command left; see launch/project/products.py

    def __post_init__(self) -> None:
        if self.failure is None:
            self._read_reason()

    def _read_reason(self) -> None:
        """0.1.0 stored these facts only in words."""
        reason = re.sub(r"rank \d+ on \S+: ", "", self.reason, count=1)
        kinds = (kind for kind, words in _WORDS_OF_0_1_0.items() if re.search(words, reason))
        self.failure = next(kinds, "") if self.status == "failed" else ""
        if signal := re.match(r"(?:killed )?by (SIG\w+)", reason):
            self.signal = signal[1]
        if needed := re.match(_WORDS_OF_0_1_0["need"], reason):
            self.needed = int(needed[1])
        if self.cause or self.exit_code is not None:
            return
        if self.reason.startswith("not submitted: "):
            self.cause = "unsubmitted"
        elif self.reason == "before it started":
            self.cause = "unstarted"


class Labels(Record, kw_only=True):
    """`labels.json`: what the user added afterwards."""

    tags: list[str] = []
    notes: list[str] = []


R = TypeVar("R")


def encode(record: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n"


def write(path: Path, record: object) -> None:
    write_atomic(path, encode(record))


def read(path: str | os.PathLike[str], kind: type[R]) -> R | None:
    """The record in a file, or None if there is no such file."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # half the system calls of `open`, which long listings feel
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:
        raise DamagedRecord(f"{path} is private to its owner.") from None
    try:
        parts = []
        while part := os.read(descriptor, 1 << 16):
            parts.append(part)
        return _decode(b"".join(parts), kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedRecord(f"{path} is damaged: {error}") from None
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        return read(path, kind)  # on NFS, another host has replaced it since it was opened
    finally:
        os.close(descriptor)


def _decode(content: bytes, kind: type[R]) -> R:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.ValidationError:
        # The requests and tickets of 0.1.0 hold a target without sections.
        fields = msgspec.json.decode(content)
        if not isinstance(fields, dict) or not isinstance(fields.get("target"), dict):
            raise
        fields["target"] = in_sections(fields["target"])
        return msgspec.json.decode(msgspec.json.encode(fields), type=kind)


def read_if_whole(path: str | os.PathLike[str], kind: type[R]) -> R | None:
    """For a record that can be done without: a damaged one is named, and counts as missing."""
    try:
        return read(path, kind)
    except DamagedRecord as error:
        pass_over(str(error))
        return None


@functools.cache
def pass_over(damage: str) -> None:
    notice(f"warning: {damage.rstrip('.')}. Continuing without that file.")


def require(path: str | os.PathLike[str], kind: type[R]) -> R:
    if (record := read(path, kind)) is None:
        raise DamagedRecord(f"{path} is missing.")
    return record


ProcessState = Literal["busy", "idle", "frozen", "blocked on I/O", "exited"]
_LIBRARIES = ("/site-packages/", "/dist-packages/", "/lib/python3", "<frozen ")


class Frame(Record):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class RankState(Record, kw_only=True):
    rank: int
    host: str
    state: ProcessState
    pid: int | None = None
    exit_code: int | None = None
    step: int | None = None
    phase: str = ""
    collective: str = ""  # the one that it waits in
    precedents: int = 0  # how often it has lately made that same call before
    collective_age: float | None = None  # seconds since it last began any collective
    stack: list[Frame] = []  # of the main thread, innermost first

    @property
    def place(self) -> Frame | None:
        """The innermost line of the job's own code."""
        own = (
            frame
            for frame in self.stack
            if "/runyard/" in frame.file or not any(part in frame.file for part in _LIBRARIES)
        )
        return next(own, self.stack[0] if self.stack else None)

    def describe(self) -> str:
        facts = [f"step {self.step}" if self.step is not None else "step unknown"]
        if self.phase not in ("", "step"):
            facts.append(f"phase {self.phase}")
        if self.state == "exited":
            facts.append(f"exited with code {self.exit_code}")
        elif self.collective and self.state != "frozen":
            facts.append(f"waits in {self.collective}")
        else:
            facts.append(self.state)
        if self.place is not None:
            facts.append(f"at {self.place}")
        return f"rank {self.rank} on {self.host}: {', '.join(facts)}"


class Incident(Record, kw_only=True):
    kind: IncidentKind
    summary: str
    remedy: str = ""  # none for an exit, whose cause is in that rank's log
    evidence: list[str] = []
    suspects: list[int] = []  # empty when no rank is at fault
    hosts: list[str] = []  # those at fault, or at the ends of the link
    ranks: list[RankState] = []
