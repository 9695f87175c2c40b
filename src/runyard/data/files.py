"""From the paths that a user gives to files, their fingerprint, and new folders."""

import contextlib
import glob
import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from runyard.base.errors import RunyardError, UserError
from runyard.base.files import file_digest, temporary_name
from runyard.base.places import is_url
from runyard.base.readers import Readers, restrict

_NUMBERED = re.compile(r"(.*?)\{(\d{1,7})\.\.(\d{1,7})\}(.*)")  # as WebDataset names its shards


def find_files(key: str, patterns: Sequence[str], *, keep_empty: bool = False) -> list[Path]:
    """The files that the setting `key` names, in a fixed order."""
    if not patterns:
        raise UserError(f"{key} is not set. Add {key}=PATH, with a file, a folder or a glob.")
    files = []
    for pattern in patterns:
        if not (found := [file for path in _matches(key, pattern) for file in _files_at(key, path)]):
            raise UserError(f"{key}: there are no files in {pattern}.")
        if not (filled := [file for file in found if file.stat().st_size]):
            empty = f"{found[0]} is" if len(found) == 1 else f"all {len(found)} files in {pattern} are"
            raise UserError(f"{key}: {empty} empty.")
        files += found if keep_empty else filled
    return files


def fingerprint(files: Sequence[Path]) -> str:
    """Depends on the files' contents and order, not on where they are."""
    try:
        digests = [file_digest(file) for file in files]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}.") from None
    whole = digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    return f"sha256:{whole}"


@contextlib.contextmanager
def new_folder(target: Path, readers: Readers = "all") -> Iterator[Path]:
    """Yield a folder to fill, which then becomes `target` whole or not at all."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder. Choose a new one.")
    draft = temporary_name(target)
    try:
        draft.mkdir(parents=True)
        restrict(draft, readers)
        yield draft
        draft.rename(target)
    except OSError as error:
        raise RunyardError(f"could not write {target}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _matches(key: str, pattern: str) -> list[Path]:
    if (numbered := _NUMBERED.fullmatch(pattern)) and not os.path.exists(pattern):
        before, first, last, after = numbered.groups()
        names = (f"{before}{number:0{len(first)}}{after}" for number in range(int(first), int(last) + 1))
        return [path for name in names for path in _matches(key, name)]
    if is_url(pattern):
        from runyard.data.remote import fetch

        try:
            return fetch(pattern)
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
    if os.path.exists(pattern):  # a real name may hold [ or *
        return [Path(pattern)]
    literal = next(parent for parent in Path(pattern).absolute().parents if os.path.isdir(parent))
    rest = str(Path(pattern).absolute().relative_to(literal))
    if matches := sorted(glob.glob(rest, root_dir=literal, recursive=True)):
        paths = [literal / match for match in matches]
        # `**` lists the files of each folder that it matches, which must not count twice.
        return [path for path in paths if not ("**" in rest and path.is_dir())]
    problem = "matches no file" if glob.escape(rest) != rest else "does not exist"
    raise UserError(f"{key}: {pattern} {problem}.")


def _files_at(key: str, path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The file itself, or what a folder holds at any depth but for hidden names. Links are followed."""
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise UserError(f"{key}: {path} is a pipe, a device or a broken link; data must be in regular files.")
    elif (real := path.resolve()) not in above:
        try:
            names = sorted(os.listdir(path))
        except OSError as error:
            raise UserError(f"{key}: cannot read {path}: {error.strerror}.") from None
        for name in names:
            if not name.startswith(".") and name != "__pycache__":
                yield from _files_at(key, path / name, (*above, real))
