"""Writes what `runyard sample` drew: a PNG file for each picture, and a contact sheet."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from runyard.base.errors import RunyardError
from runyard.data.pictures.read import png_bytes
from runyard.data.pictures.sheets import contact_sheet
from runyard.train.sampling import Picture

_LONGEST_STEM = 80
_SHEET_LABELS, _SHEET_PICTURES = 32, 32  # the most that a sheet shows: labels, and pictures of each


def write_pictures(pictures: Sequence[Picture], folder: Path) -> list[dict[str, str | None]]:
    """Each file's path and label. The sheet comes last, and has no label."""
    groups = defaultdict(list)
    written: list[dict[str, str | None]] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for picture in pictures:
            groups[picture.label].append(picture.pixels)
            path = _write_new(folder, _stem(picture.label), png_bytes(picture.pixels))
            written.append({"path": path, "label": picture.label})
        shown = [(label, group[:_SHEET_PICTURES]) for label, group in groups.items()][:_SHEET_LABELS]
        written.append({"path": _write_new(folder, "sheet", png_bytes(contact_sheet(shown))), "label": None})
    except OSError as error:
        raise RunyardError(f"could not write to {folder}: {error.strerror or error}.") from None
    return written


def _stem(label: str) -> str:
    """Only ASCII letters, digits and hyphens, so that no label can name another place."""
    letters = unicodedata.normalize("NFKD", label).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall("[a-z0-9]+", letters))[:_LONGEST_STEM].rstrip("-") or "picture"


def _write_new(folder: Path, stem: str, content: bytes) -> str:
    """Under the first number that is free."""
    paths = (folder / f"{stem}-{number:03d}.png" for number in itertools.count(1))
    path = next(path for path in paths if not os.path.lexists(path))
    with path.open("xb") as file:
        file.write(content)
    return str(path)
