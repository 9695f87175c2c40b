"""`reported.json`: the settings that a script resolved or reported, by dotted key, with secrets hidden."""

from typing import Any

import msgspec

from runyard.base.files import write_atomic
from runyard.store.run import Attempt, Run

_FILE = "reported.json"


def write_reported(attempt: Attempt, settings: dict[str, Any]) -> None:
    write_atomic(attempt.path / _FILE, msgspec.json.encode(settings))


def read_reported(run: Run) -> dict[str, Any]:
    """Those of the last attempt that reported any."""
    number = 1
    while not Attempt(run, number).is_newest():  # quicker than listing the folder
        number += 1
    for earlier in range(number, 0, -1):
        try:
            with open(f"{Attempt(run, earlier).folder}/{_FILE}", "rb") as file:
                return msgspec.json.decode(file.read(), type=dict[str, Any])
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            continue
    return {}
