"""The files that a run wrote. None is served that holds a secret or lies outside the run.

A download starts only once the whole file has been searched for secrets. The page shows pictures of up to 32
MiB, and the first 200 kB of a text.
"""

import functools
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runyard.base.errors import RunyardError
from runyard.base.files import file_stamp
from runyard.spec.secret_files import is_secret_file, redact, text_in
from runyard.store.privacy import is_noted_as_secret, secret_check
from runyard.store.run import Run
from runyard.store.run_files import WrittenFile, written_files

_PICTURES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".bmp": "image/bmp",
    ".svg": "image/svg+xml",
}
_PAGE = 200
_LARGEST_PICTURE = 32 << 20
_LONGEST_TEXT = 200_000
_PAST_THE_CUT = 8192  # so that a secret that the cut would halve is still found

Files = Mapping[str, WrittenFile]


class Withheld(RunyardError):
    pass


def own_files(run: Run) -> Files:
    """By path. A job can put a link in place of its whole folder, and then even the names are not its own."""
    inside = os.path.realpath(run.path)
    is_inside = functools.cache(lambda folder: Path(os.path.realpath(folder)).is_relative_to(inside))
    return {file.path: file for file in written_files(run) if is_inside(file.location.parent)}


def file_list(files: Files, words: str, page: int, *, only_pictures: bool = False) -> dict[str, Any]:
    matching = [file for file in files.values() if words.casefold() in file.path.casefold()]
    if only_pictures:
        matching = list(filter(picture_type, matching))
    pages = max(1, -(-len(matching) // _PAGE))
    page = min(max(page, 1), pages)
    return {
        "files": list(map(_describe, matching[(page - 1) * _PAGE : page * _PAGE])),
        "matching": len(matching),
        "total": len(files),
        "page": page,
        "pages": pages,
    }


def picture_type(file: WrittenFile) -> str | None:
    return _PICTURES.get(file.location.suffix.lower()) if file.size <= _LARGEST_PICTURE else None


def file_text(run: Run, files: Files, file: WrittenFile) -> dict[str, Any]:
    """The start of the file, without its secrets. A picture or another binary file has no text."""
    if picture_type(file):
        checked_file(run, files, file)
        return {"is_picture": True, "version": _describe(file)["version"]}
    with _own_location(run, files, file).open("rb") as opened:
        content = opened.read(_LONGEST_TEXT + _PAST_THE_CUT)
    text = redact(text_in(content), secret_check([run]).known)
    is_cut = len(content) == _LONGEST_TEXT + _PAST_THE_CUT
    return {
        "text": None if content and not text else text[:-_PAST_THE_CUT] if is_cut else text,
        "is_cut": is_cut and bool(text),
    }


def checked_file(run: Run, files: Files, file: WrittenFile) -> Path:
    """Where the file is, once all of it has been searched for secrets."""
    path = _own_location(run, files, file)
    refuse_secrets(run, path, file.path)
    return path


def refuse_secrets(run: Run, path: Path, name: str) -> None:
    check = secret_check([run])
    check.file(path, name)
    check.refuse_any("the file is not served")


def _own_location(run: Run, files: Files, file: WrittenFile) -> Path:
    """A link may lead only to another file that the run wrote: its folder also holds what it was lent."""
    path = Path(os.path.realpath(file.location))
    if not path.is_relative_to(os.path.realpath(run.path)):
        raise Withheld(f"{file.path} is a link that leads out of the run, so it is not shown.")
    if file.location.is_symlink():
        namesakes = (other.location for other in files.values() if other.location.name == path.name)
        if not any(not other.is_symlink() and os.path.realpath(other) == str(path) for other in namesakes):
            raise Withheld(f"{file.path} is a link to something that the run did not write.")
    if not stat.S_ISREG(path.stat().st_mode):
        raise Withheld(f"{file.path} is not a plain file.")
    if is_secret_file(file.path) or is_secret_file(path.name) or is_noted_as_secret(run, path):
        raise Withheld(f"{file.path} may hold a secret, so it is not shown.")
    return path


def _describe(file: WrittenFile) -> dict[str, Any]:
    is_link = file.location.is_symlink()
    return {
        "path": file.path,
        "size": None if is_link else file.size,
        "is_picture": not is_link and picture_type(file) is not None,
        "version": None if is_link else str(file_stamp(file.location)[1]),  # so that a new picture is fetched
    }
