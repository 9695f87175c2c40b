"""Leads a Python that reaches the project by its absolute path to the run's copy of it.

That is how `pip install -e`, `sys.path.append`, `os.chdir` and a script's `python /path/t.py` get there.
Like the hook that imports it, this runs in any version of Python and any environment.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python
if TYPE_CHECKING:
    from typing import Any

_COPY = os.environ["RUNYARD_PROJECT_COPY"]
_ROOT = os.environ["RUNYARD_PROJECT"]  # with no link in its path
_RUNS = os.environ["RUNYARD_PROJECT_RUNS"]  # likewise; it is often inside the project
_change_folder = os.chdir


def _is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def _copy_of(path: str) -> str:
    """The same path if it is not the project's, or if the run has nothing of its own there."""
    if not os.path.isabs(path) or path == os.path.dirname(__file__):
        return path
    if sys.prefix != _ROOT and _is_within(path, sys.prefix):  # an environment in the project
        return path
    if os.path.basename(path) == "site-packages":  # of the one that the run's own stands in for
        return path
    real = os.path.realpath(path)
    if not _is_within(real, _ROOT) or (_is_within(real, _RUNS) and not _is_within(_ROOT, _RUNS)):
        return path
    candidate = os.path.normpath(os.path.join(_COPY, os.path.relpath(real, _ROOT)))
    exists = os.path.exists(candidate) or os.path.exists(candidate + ".py")
    # A shared folder leads back to the original.
    return candidate if exists and os.path.realpath(candidate) != real else path


def _path_hook(entry: str) -> "Any":
    mirror = _copy_of(entry)
    if mirror != entry:
        for hook in [other for other in sys.path_hooks if other is not _path_hook]:
            try:
                return hook(mirror)
            except ImportError:
                continue
    raise ImportError(entry)


def _redirect_imports() -> None:
    sys.path_hooks.insert(0, _path_hook)
    sys.path[:] = [_copy_of(entry) if entry else entry for entry in sys.path]
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # the finders that setuptools installs
            mapping, namespaces = getattr(module, "MAPPING", {}), getattr(module, "NAMESPACES", {})
            mapping.update({package: _copy_of(path) for package, path in mapping.items()})
            namespaces.update({package: list(map(_copy_of, paths)) for package, paths in namespaces.items()})


def _leave_the_original() -> bool:
    """Only a folder of code has a copy. One of data or results is used as its absolute path says."""
    try:
        folder = os.getcwd()
        if not _is_within(folder, _ROOT):
            return False
        with open(os.environ["RUNYARD_PROJECT_FOLDERS"], "rb") as file:
            is_code = os.fsencode(folder[len(_ROOT) :]) in file.read().splitlines()
    except (OSError, KeyError):  # the folder has been removed, or this is no job but `sample` or the like
        return False
    if is_code:
        _change_folder(_COPY + folder[len(_ROOT) :])
    return is_code


def chdir(path: "Any") -> None:
    _change_folder(path)
    _leave_the_original()


def _start_again_in_the_copy() -> None:
    """Python has already chosen its script, and made the paths of PYTHONPATH absolute."""
    has_moved = _leave_the_original()
    words = list(getattr(sys, "orig_argv", ()))  # from Python 3.10
    at = len(words) - len(getattr(sys, "argv", ()))
    if not 0 < at < len(words) or words[at] != sys.argv[0] or words[at].startswith("-"):
        return
    script = os.path.realpath(words[at])
    if _copy_of(script) != script:
        words[at] = _copy_of(script)
    elif not has_moved:
        return
    os.execv(sys.executable, [sys.executable, *words[1:]])


def install() -> None:
    _start_again_in_the_copy()
    _redirect_imports()
    chdir.__doc__ = _change_folder.__doc__
    os.chdir = chdir
    os.supports_fd.add(chdir)
