"""Runs when a job's Python starts, so that a project installed with `pip install -e` imports from its copy.

This is any version of Python in any environment, so it cannot import runyard.
"""

import os
import sys


def _copy_of(path: str) -> str:
    root, copy = os.environ["RUNYARD_PROJECT"], os.environ["RUNYARD_PROJECT_COPY"]
    inside = os.path.relpath(os.path.realpath(path), os.path.realpath(root))
    if not os.path.isabs(path) or inside.split(os.sep)[0] == os.pardir:
        return path
    if sys.prefix != root and (path + os.sep).startswith(
        sys.prefix + os.sep
    ):  # an environment in the project
        return path
    candidate = os.path.normpath(os.path.join(copy, inside))
    exists = os.path.exists(candidate) or os.path.exists(candidate + ".py")
    # A shared folder leads back to the original.
    return candidate if exists and os.path.realpath(candidate) != os.path.realpath(path) else path


def _redirect_imports() -> None:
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
if "RUNYARD_TAG_RANKS" in os.environ:
    __import__("runyard_rank_tags").install()
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if "RUNYARD_PROJECT_COPY" in os.environ:
    _redirect_imports()
_run_the_hook_that_this_hides()
