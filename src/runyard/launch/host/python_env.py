"""Describes the Python and the packages that a job will find."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from runyard.base.files import file_stamp
from runyard.base.version import VERSION
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.spec.template import env_of, words_of
from runyard.store.records import Environment, Python

PYTHON = re.compile(r"(?<![^\s;&|(])(?:\S*/)?python[\d.]*(?!\S)")
_PROBE = "import json, sys; print(json.dumps([sys.version.split()[0], sys.path[1:]]))"
_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+)(?:-.*)?\.(?:dist|egg)-info")

Found = Sequence[tuple[str, Sequence[str]]]
"""The folders that a Python searches, with the names in each."""


def describe_environment(job: Job, secrets: Secrets, python: str | None = None) -> Environment:
    """`python` is the one that a target names for recipes."""
    interpreter = (python or sys.executable) if job.recipe else _interpreter_of(job)
    own = filter(None, env_of(job).get("PYTHONPATH", "").split(os.pathsep))
    found = survey(interpreter, tuple(os.path.normpath(os.path.join(job.directory, one)) for one in own))
    names = sorted(name for name in secrets.values if name in os.environ)
    return Environment(runyard=VERSION, secrets=names, **found.fields())


@functools.cache
def survey(interpreter: str, first: tuple[str, ...] = ()) -> Python:
    """`first` are folders that it searches before its own."""
    version, search_path = sys.version.split()[0], sys.path[0 if sys.flags.safe_path else 1 :]
    if not _is_this_python(interpreter):
        try:
            probe = subprocess.run([interpreter, "-c", _PROBE], capture_output=True, cwd="/", timeout=60)
            version, search_path = json.loads(probe.stdout.splitlines()[-1])
        except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
            return Python(python="", interpreter=interpreter, packages={})
    return python_of(version, interpreter, file_stamp(Path(interpreter)), _listed([*first, *search_path]))


def python_of(version: str, interpreter: str, stamp: tuple[int, int], found: Found) -> Python:
    """Folder names give the versions far sooner than reading each package's metadata would."""
    packages, folders = {}, {}
    for folder, names in reversed(found):
        for match in filter(None, map(_DISTRIBUTION.fullmatch, sorted(names))):
            name = match[1].lower().replace("_", "-")
            packages[name], folders[name] = match[2], f"{folder}/{match[0]}"
    origins = {name: _origin(folders[name]) for name in sorted(folders) if name != "runyard"}
    return Python(
        python=version,
        interpreter=interpreter,
        packages=dict(sorted(packages.items())),
        origins={name: origin for name, origin in origins.items() if origin},
        path=list(dict.fromkeys(folder for folder, _ in found)),
        stamp=stamp,
    )


def python_facts(python: Python) -> tuple[object, ...]:
    """Equal for two that would import the same."""
    return python.python, python.interpreter, python.packages, python.origins, python.path


def as_it_is_now(python: Python) -> Python:
    """Nothing is run, since the interpreter may start only after a command has activated it."""
    stamp = file_stamp(Path(python.interpreter))
    version = python.python if stamp == python.stamp else "another"
    return python_of(version, python.interpreter, stamp, _listed(python.path))


def _listed(folders: Iterable[str]) -> Found:
    found = []
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(OSError):
            found.append((folder, os.listdir(folder)))
    return found


def _origin(info: str) -> str:
    """What is installed from git or a folder keeps its version through changes (PEP 610)."""
    try:
        direct = json.loads(Path(info, "direct_url.json").read_bytes())
        if direct.get("dir_info", {}).get("editable"):
            return unquote(urlsplit(direct["url"]).path)
        if commit := direct.get("vcs_info", {}).get("commit_id"):
            return f"commit {commit}"
        rows = Path(info, "RECORD").read_bytes().splitlines()
    except (OSError, ValueError, LookupError, AttributeError):
        return ""
    own = sorted(row for row in rows if not re.search(rb"^\.\./|\.dist-info/|\.pyc,", row))
    return f"files {hashlib.sha256(b' '.join(own)).hexdigest()[:12]}"


def _interpreter_of(job: Job) -> str:
    named = next((match[0] for word in words_of(job.command) if (match := PYTHON.search(word))), "python3")
    path = os.path.join(job.directory, named) if "/" in named else named
    return shutil.which(path, path=job.env.get("PATH")) or sys.executable


def _is_this_python(interpreter: str) -> bool:
    """As `python3` is beside `python`. Its folder decides on its packages, wherever the link leads."""
    is_beside = os.path.dirname(interpreter) == os.path.dirname(sys.executable)
    return is_beside and os.path.realpath(interpreter) == os.path.realpath(sys.executable)
