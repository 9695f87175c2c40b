"""Notes an exception that ends a process, since a log shows one that was handled in the same way.

Like the hook that imports it, this runs in any version of Python and any environment.
"""

import atexit
import os
import sys


def _note(path: str, is_the_job: bool) -> None:
    """Its class and its count of lines. The message may hold a secret, and the log has it."""
    error = getattr(sys, "last_value", None)
    if error is None:
        return
    try:
        lines = "\n".join([str(error), *getattr(error, "__notes__", ())]).count("\n") + 1
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"{type(error).__name__} {lines} {int(is_the_job)}\n")
    except Exception:  # a fault here must not change how the job ends
        pass


def install() -> None:
    folder = os.environ.get("RUNYARD_ATTEMPT")
    if folder:
        path = os.path.join(folder, f"uncaught-{os.environ.get('RANK', '0')}.txt")
        atexit.register(_note, path, str(os.getppid()) == os.environ.get("RUNYARD_SUPERVISOR"))
