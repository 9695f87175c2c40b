"""`shell.json`: how far each rank's shell got in its command, with secrets hidden."""

import msgspec

from runyard.base.files import write_atomic
from runyard.store.run import Attempt

_FILE = "shell.json"


class ShellPlace(msgspec.Struct):
    command: str  # the last that it started, as `line 3: python train.py | tee log`
    stage: str = ""  # of that pipe, if one but the last failed


def write_shell_places(attempt: Attempt, by_rank: dict[str, ShellPlace]) -> None:
    write_atomic(attempt.path / _FILE, msgspec.json.encode(by_rank))


def read_shell_place(attempt: Attempt, rank: int | None) -> ShellPlace | None:
    try:
        by_rank = msgspec.json.decode((attempt.path / _FILE).read_bytes(), type=dict[str, ShellPlace])
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None
    return next(iter(by_rank.values())) if rank is None and len(by_rank) == 1 else by_rank.get(str(rank))
