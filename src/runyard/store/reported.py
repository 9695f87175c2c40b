"""`reported.json`: the settings that a script resolved or reported, by dotted key, with secrets hidden.

`options.json` has the flags by which argparse takes them, for each script's file name.
"""

from typing import Any, Literal

import msgspec

from runyard.base.files import write_atomic
from runyard.store.run import Attempt, Run

_FILE = "reported.json"
_OPTIONS_FILE = "options.json"


class Option(msgspec.Struct):
    flags: list[str]
    takes: Literal["nothing", "word", "words"]
    opposite: str | None = None  # the switch that makes it false


def write_options(attempt: Attempt, options: dict[str, dict[str, Any]]) -> None:
    write_atomic(attempt.path / _OPTIONS_FILE, msgspec.json.encode(options))


def read_options(run: Run, script: str) -> dict[str, Option]:
    """By the name of the setting."""
    try:
        return msgspec.convert(_newest(run, _OPTIONS_FILE).get(script, {}), dict[str, Option])
    except msgspec.ValidationError:
        return {}


def write_reported(attempt: Attempt, settings: dict[str, Any]) -> None:
    write_atomic(attempt.path / _FILE, msgspec.json.encode(settings))


def read_reported(run: Run) -> dict[str, Any]:
    """Those of the last attempt that reported any."""
    return _newest(run, _FILE)


def _newest(run: Run, name: str) -> dict[str, Any]:
    number = 1
    while not Attempt(run, number).is_newest():  # quicker than listing the folder
        number += 1
    for earlier in range(number, 0, -1):
        try:
            with open(f"{Attempt(run, earlier).folder}/{name}", "rb") as file:
                return msgspec.json.decode(file.read(), type=dict[str, Any])
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            continue
    return {}
