"""Notices for the person at the terminal."""

import contextlib
import functools
import sys


def notice(message: str) -> None:
    """Print progress or a warning to standard error. A closed terminal never stops the work."""
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)


@functools.cache
def notice_once(message: str) -> None:
    """For what would be repeated by each trial of a sweep, or each step of a loop."""
    notice(message)
