"""Code that is neither in a job's snapshot nor as it was installed, so that no version describes it."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.files import file_stamp
from runyard.data.digests import digest_of_files
from runyard.launch.project.scan import is_junk
from runyard.store.records import Library, Python
from runyard.store.snapshots import is_source

_OTHER_CODE = re.compile(r".*\.(?:so|pyc|dylib|json|gin|ini|cfg|jinja2?|j2)")

Stamps = dict[str, tuple[int, int]]


def stamps_of(place: str) -> Stamps:
    """By path, those of a module, or of the code and settings in a package."""
    files = [place] if os.path.isfile(place) else []
    seen = set()
    for folder, inner, names in os.walk(place, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        inner[:] = sorted(name for name in inner if is_new and not (name.startswith(".") or is_junk(name)))
        files += [f"{folder}/{name}" for name in names if is_source(name) or _OTHER_CODE.fullmatch(name)]
    return {file: file_stamp(Path(file)) for file in files if os.path.isfile(file)}


def digest_of(place: str, stamps: Stamps) -> str:
    """Empty if there is nothing, or it cannot be read."""
    try:
        files = {file.removeprefix(place): Path(file) for file in stamps}
        return digest_of_files(files)[:20] if files else ""
    except UserError:
        return ""


def describe_library(name: str, place: str) -> tuple[Library, Stamps]:
    """With the stamps of the files that its digest is of. There are none if they changed meanwhile."""
    from runyard.launch.project.capture import ask_git

    stamps = stamps_of(place)
    digest, folder = digest_of(place, stamps), Path(place if os.path.isdir(place) else os.path.dirname(place))
    commit = ask_git(folder, "log", "-1", "--format=%H").strip()
    is_tracked = commit and ask_git(folder, "ls-files", "--", f":(literal){os.path.realpath(place)}")
    library = Library(name=name, place=place, commit=commit if is_tracked else None, digest=digest)
    return library, stamps if stamps == stamps_of(place) else {}


def importable_by(python: Python) -> Iterator[str]:
    """The places of all the libraries that it could load, where it is not known which it did."""
    editable = [origin for origin in python.origins.values() if os.path.isabs(origin)]
    for folder in dict.fromkeys([*python.path, *editable, *(f"{one}/src" for one in editable)]):
        if not re.search(r"-packages$|/lib(?:64)?/python3[^/]*(?:/lib-dynload)?$", folder):
            yield from glob.glob(f"{glob.escape(folder)}/*.py")
            yield from map(os.path.dirname, glob.glob(f"{glob.escape(folder)}/*/__init__.py"))
