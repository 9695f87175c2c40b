"""Gives a Python whose reader closed early, as `head` does, the exit code that other programs have then.

Like the hook that imports it, this runs in any version of Python and any environment.
"""

import atexit
import os
import sys

_KILLED_BY_SIGPIPE = 141


def _exit_as_by_sigpipe() -> None:
    if not isinstance(getattr(sys, "last_value", None), BrokenPipeError):
        return
    import select

    output = select.poll()
    output.register(1, 0)
    if output.poll(0):  # else the pipe that broke was another, such as a socket
        os._exit(_KILLED_BY_SIGPIPE)


def install() -> None:
    atexit.register(_exit_as_by_sigpipe)  # the first to be registered runs last
