"""What the two machines say to each other. Both run the same code, so none of this is a stored format."""

import os
import select
import struct
from typing import Any

import msgspec

from runyard.spec.job import Job
from runyard.spec.target import Target
from runyard.store.records import Code, Status

GREETING = b"\nrunyard-agent:"  # a login shell may print anything before it
Stamp = tuple[int, int]  # size, and modification time


class Message(msgspec.Struct, tag=True):
    pass


class Hello(Message):
    base: str


class Notice(Message):
    text: str


class Refusal(Message):
    text: str
    exit_code: int


class Done(Message):
    pass


class Survey(Message):
    """What a submission needs there. The answer is `Lacking`."""

    snapshots: list[str]
    data: dict[str, dict[str, Stamp]]  # the files of each path that is sent
    mapped: dict[str, str]


class Lacking(Message):
    manifests: list[str]
    contents: list[str]
    data: list[str]


class Blobs(Message):
    """Parts of snapshots. A manifest is answered with what else is `Lacking`."""

    manifests: list[bytes] = []
    contents: list[bytes] = []


class Environment(msgspec.Struct):
    name: str
    snapshot: str | None
    file: str | None  # in it, that lists the project's needs
    packages: list[str]  # runyard's own needs
    importable: list[str]  # the project's folders, where it would be installed itself


class Prepare(Message):
    """Lay out the project, and go on in its environment."""

    current: dict[str, str]  # snapshots, by the project's folder
    recorded: dict[str, str]  # only for a folder that has nothing yet
    folders: list[str]
    environment: Environment | None


class Receive(Message):
    """Make room for a run that is about to be copied. The answer is `Room`."""

    run: int
    created: float
    attempt: int


class Room(Message):
    is_wanted: bool  # else it is there already, and jobs may be reading it


class Adopt(Message):
    run: int
    home: str
    moved: list[str]


class Pending(msgspec.Struct):
    blueprint: dict[str, Any]
    trials: list[Any]
    jobs: list[Job]
    file: str | None
    reuses: bool
    needs: dict[str, list[int]]  # a run's number, or -1 - the place of an earlier entry


class Start(Message):
    pending: list[Pending]
    in_place: bool


class Resume(Message):
    runs: list[int]
    sweeps: list[int]
    overrides: list[tuple[str, Any]]
    current_code: bool
    force: bool
    max_trials: int | None
    added: list[str]


class Fork(Message):
    parent: int
    overrides: list[tuple[str, Any]]
    words: list[str]
    at: str | None
    current_code: bool
    with_files: bool


class Submit(Message):
    token: str  # a second submission with it gets the first one's receipt
    order: Start | Resume | Fork
    target: Target
    cwd: str
    captured: dict[str, tuple[Code, str]]  # by the job's folder
    meanings: dict[str, int]  # of `last` and of names, which the laptop's home decides
    secrets: dict[str, str]
    env: dict[str, str]


class Reserve(Message):
    """The agent asks for numbers, which the laptop's home gives out. It is answered with `Numbers`."""

    runs: int = 0
    sweeps: int = 0
    above: int = 0
    again: list[str] = []  # runs and sweeps that are about to change


class Numbers(Message):
    numbers: list[int]


class Receipt(Message):
    attempts: list[tuple[int, int]]
    runs: list[int]
    watched: list[int]
    sweeps: list[int]
    is_repeat: bool = False


class Known(msgspec.Struct, array_like=True):
    """A file of the mirror."""

    size: int
    modified: int
    tail: int  # a checksum of its end, to tell a file that has grown from one that was rewritten


class Look(Message):
    """Answered with `SweepNews`, `RunNews` and `Owed`, and then `Looked`."""

    runs: dict[int, tuple[int, dict[str, Known]]]  # the first attempt that is wanted, and what is here
    sweeps: dict[int, list[str]]


class Piece(msgspec.Struct, array_like=True):
    name: str
    offset: int
    content: bytes
    modified: int
    mode: int


class RunNews(Message):
    run: int
    attempt: int
    pieces: list[Piece]
    status: Status
    reason: str
    remark: str
    seconds: float | None
    is_whole: bool


class SweepNews(Message):
    sweep: int
    files: dict[str, bytes]


class Owed(Message):
    """A notice for a webhook, which the other machine has not sent."""

    run: int
    entry: int  # of its `notify`
    name: str  # of no other notice
    facts: bytes | None  # None while a node is still trying


class Looked(Message):
    is_busy: bool  # a submission is under way


class Cancel(Message):
    runs: list[int]


class Remove(Message):
    runs: list[int]
    sweeps: list[int]


class ListFiles(Message):
    run: int
    paths: list[str]  # none means all


class Listing(Message):
    files: dict[str, Stamp]  # relative to the run's folder
    links: dict[str, str]
    folders: list[str]
    named: list[str]  # those that were asked for
    written: dict[str, tuple[int, str]]  # the size and place of each that the job wrote, by its name for it


_DECODER = msgspec.msgpack.Decoder(
    Hello | Notice | Refusal | Done | Survey | Lacking | Blobs | Prepare | Receive | Adopt | Submit | Reserve
    | Numbers | Receipt | Look | RunNews | SweepNews | Looked | Cancel | Remove | ListFiles | Listing
    | Room | Owed
)  # fmt: skip
_LENGTH = struct.Struct("!I")


class Channel:
    """Unbuffered, so that the agent can hand its pipes to another Python between two messages."""

    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = self.descriptors = reading, writing
        self.patience: float | None = None  # seconds of silence, after which reading raises TimeoutError

    def send(self, message: Message) -> None:
        content = msgspec.msgpack.encode(message)
        self.write(_LENGTH.pack(len(content)) + content)

    def receive(self) -> Message:
        (length,) = _LENGTH.unpack(self.read(_LENGTH.size))
        return _DECODER.decode(self.read(length))

    def has_input(self) -> bool:
        return bool(select.select([self._reading], [], [], 0)[0])

    def write(self, content: bytes) -> None:
        rest = memoryview(content)
        while rest:
            if not select.select([], [self._writing], [], self.patience)[1]:
                raise TimeoutError
            rest = rest[os.write(self._writing, rest[: select.PIPE_BUF]) :]

    def read(self, size: int) -> bytes:
        content = bytearray()
        while len(content) < size:
            if not select.select([self._reading], [], [], self.patience)[0]:
                raise TimeoutError
            if not (part := os.read(self._reading, min(size - len(content), 1 << 20))):
                raise EOFError
            content += part
        return bytes(content)
