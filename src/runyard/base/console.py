"""Notices for the person at the terminal."""

import contextlib
import sys


def notice(message: str) -> None:
    """Print progress or a warning to standard error. A closed terminal never stops the work."""
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
