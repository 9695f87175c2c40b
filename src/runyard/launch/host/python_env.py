"""Records the Python and the packages that a job will find."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys

from runyard.base.version import VERSION
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.spec.template import words_of
from runyard.store.records import Environment

_PYTHON = re.compile(r"(?<![^\s;&|(])(?:\S*/)?python[\d.]*(?!\S)")
_PROBE = "import json, sys; print(json.dumps([sys.version.split()[0], sys.path]))"


def describe_environment(job: Job, secrets: Secrets, python: str | None = None) -> Environment:
    """`python` is the one that a target names for recipes."""
    interpreter = (python or sys.executable) if job.recipe else _interpreter_of(job)
    version, packages = _survey(interpreter)
    names = sorted(name for name in secrets.values if name in os.environ)
    return Environment(
        runyard=VERSION, python=version, interpreter=interpreter, packages=packages, secrets=names
    )


def _interpreter_of(job: Job) -> str:
    named = next((match[0] for word in words_of(job.command) if (match := _PYTHON.search(word))), "python3")
    path = os.path.join(job.directory, named) if "/" in named else named
    return shutil.which(path, path=job.env.get("PATH")) or sys.executable


def _is_this_python(interpreter: str) -> bool:
    """As `python3` is beside `python`. Its folder decides on its packages, wherever the link leads."""
    is_beside = os.path.dirname(interpreter) == os.path.dirname(sys.executable)
    return is_beside and os.path.realpath(interpreter) == os.path.realpath(sys.executable)


@functools.cache
def _survey(interpreter: str) -> tuple[str, dict[str, str]]:
    """Folder names give the versions far sooner than reading each package's metadata would."""
    version, search_path = sys.version.split()[0], sys.path
    if not _is_this_python(interpreter):
        try:
            probe = subprocess.run([interpreter, "-c", _PROBE], capture_output=True, cwd="/", timeout=60)
            version, search_path = json.loads(probe.stdout.splitlines()[-1])
        except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
            return "", {}
    packages = {}
    for folder in reversed([entry for entry in search_path if os.path.isdir(entry)]):
        for name in os.listdir(folder):
            if match := re.fullmatch(r"([^-]+)-([^-]+)(?:-.*)?\.(?:dist|egg)-info", name):
                packages[match[1].lower().replace("_", "-")] = match[2]
    return version, dict(sorted(packages.items()))
