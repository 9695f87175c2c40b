"""Runs when a job's Python starts, and installs the hooks beside it.

This is any version of Python in any environment, so it cannot import runyard. PYTHONPATH leads here,
and in runyard's own environment so does `runyard.pth`, which holds under `-I` and any other PYTHONPATH.
"""

import os
import sys


def _run_the_hook_that_this_hides() -> None:
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this


if "RUNYARD_PROJECT_COPY" in os.environ:
    __import__("runyard_project").install()
if "RUNYARD_WATCH" in os.environ and os.environ.get("RUNYARD_CAPTURE") != "off":
    __import__("runyard_capture").install()
__import__("runyard_pipes").install()
__import__("runyard_uncaught").install()
if "RUNYARD_PROJECT_ATTACHMENTS" in os.environ:
    __import__("runyard_writes").install()
if "RUNYARD_WATCH" in os.environ:
    __import__("runyard_ranks").install()
    __import__("runyard_loads").install()
if "RUNYARD_WATCH" in os.environ and "OMPI_COMM_WORLD_RANK" in os.environ:
    __import__("runyard_mpi").install()
if "RUNYARD_TAG_RANKS" in os.environ:
    __import__("runyard_rank_tags").install()
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_run_the_hook_that_this_hides()
