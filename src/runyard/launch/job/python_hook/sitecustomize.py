"""Runs when a job's Python starts, so that a project installed with `pip install -e` imports from its copy.

This is any version of Python in any environment, so it cannot import runyard.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python
if TYPE_CHECKING:
    from typing import Any


def _copy_of(path: str) -> str:
    root, copy = os.environ["RUNYARD_PROJECT"], os.environ["RUNYARD_PROJECT_COPY"]
    inside = os.path.relpath(os.path.realpath(path), os.path.realpath(root))
    if not os.path.isabs(path) or inside.split(os.sep)[0] == os.pardir:
        return path
    if sys.prefix != root and (path + os.sep).startswith(
        sys.prefix + os.sep
    ):  # an environment in the project
        return path
    if os.path.basename(path) == "site-packages":  # of the one that the run's own stands in for
        return path
    candidate = os.path.normpath(os.path.join(copy, inside))
    exists = os.path.exists(candidate) or os.path.exists(candidate + ".py")
    # A shared folder leads back to the original.
    return candidate if exists and os.path.realpath(candidate) != os.path.realpath(path) else path


def _path_hook(entry: str) -> "Any":
    """For a script that itself adds the project's absolute path to `sys.path`."""
    root, copy = os.environ.get("RUNYARD_PROJECT", "\0"), os.environ.get("RUNYARD_PROJECT_COPY", "\0")
    folder = f"{entry}{os.sep}"
    is_original = folder.startswith(root + os.sep) and not folder.startswith(copy + os.sep)
    mirror = _copy_of(entry) if is_original else entry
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


def _run_the_hook_that_this_hides() -> None:
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this


if "RUNYARD_WATCH" in os.environ and os.environ.get("RUNYARD_CAPTURE") != "off":
    __import__("runyard_capture").install()
__import__("runyard_pipes").install()
__import__("runyard_uncaught").install()
if "RUNYARD_PROJECT_ATTACHMENTS" in os.environ:
    __import__("runyard_writes").install()
if "RUNYARD_WATCH" in os.environ:
    __import__("runyard_ranks").install()
if "RUNYARD_WATCH" in os.environ and "OMPI_COMM_WORLD_RANK" in os.environ:
    __import__("runyard_mpi").install()
if "RUNYARD_TAG_RANKS" in os.environ:
    __import__("runyard_rank_tags").install()
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if "RUNYARD_PROJECT_COPY" in os.environ:
    _redirect_imports()
_run_the_hook_that_this_hides()
