"""Where things are: the cache, and paths that may be URLs."""

import os
import re
from pathlib import Path

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def absolute(text: str, base: Path) -> str:
    """A path or glob made absolute against `base`. A URL stays as it is."""
    return text if is_url(text) else os.path.normpath(base / os.path.expanduser(text))


def locations_in(value: object) -> list[str]:
    """The absolute paths and URLs among a setting's values, however they are nested."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [location for item in items for location in locations_in(item)]
    return [value] if isinstance(value, str) and (os.path.isabs(value) or is_url(value)) else []


SEAL = ".runyard-seal"  # ends the name of each file that holds checksums of cached files


def cache_dir() -> Path:
    """The folder for downloads and prepared data. Anything in it can be made again."""
    if chosen := os.environ.get("RUNYARD_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "runyard"
