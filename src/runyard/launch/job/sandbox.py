"""The two steps around bubblewrap, each of which replaces itself with the next. Run by path.

runyard signals every process of a job. bubblewrap would die of that at once, and end the job before it had
saved, so it is started with those signals ignored, and they are restored for the job inside it.
"""

import os
import signal
import sys

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def _outside(argv: list[str]) -> list[str]:
    """After `--ro-bind-data` stands a variable's name. Its value is handed over in memory."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    for at in range(argv.index("--")):
        if argv[at] == "--ro-bind-data":
            descriptor = os.memfd_create("secret", 0)
            os.pwrite(descriptor, os.fsencode(os.environ[argv[at + 1]]), 0)
            argv[at + 1] = str(descriptor)
    return argv


def _inside(argv: list[str]) -> list[str]:
    for number in (*_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ):  # Python itself ignores the last two
        signal.signal(number, signal.SIG_DFL)
    return argv


if __name__ == "__main__":
    command = {"outside": _outside, "inside": _inside}[sys.argv[1]](sys.argv[2:])
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"could not start {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)
