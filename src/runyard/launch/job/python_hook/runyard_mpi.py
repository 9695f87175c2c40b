"""A rank of mpi4py that exits waits in MPI_Finalize for the others, which may be waiting for it.

Like the hook that imports it, this runs in any version of Python and any environment.
"""

from __future__ import annotations

import atexit
import os
import sys

from runyard_imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install() -> None:
    after_import("mpi4py.MPI", _watch_the_exit)


def _watch_the_exit(mpi: Any) -> None:
    show = sys.excepthook

    def show_and_abort(*error: Any) -> None:
        """As under `python -m mpi4py`, the abort comes after the exit handlers."""
        show(*error)
        __import__("mpi4py.run").run.set_abort_status(error[1])

    def note_finalizing() -> None:
        """By then there is no interpreter, and so no stack for the watchdog to read."""
        if mpi.Is_initialized() and not mpi.Is_finalized() and os.path.isdir(os.environ["RUNYARD_WATCH"]):
            open(os.path.join(os.environ["RUNYARD_WATCH"], "finalizing-" + rank), "w").close()

    rank = os.environ["OMPI_COMM_WORLD_RANK"]
    sys.excepthook = show_and_abort
    atexit.register(note_finalizing)
