"""For `--interactive`: the job reads the user's terminal, and what it prints is both shown and logged."""

import contextlib
import os
import termios
import tty


class Terminal:
    """The job prints to a pseudo-terminal of its own, so that prompts and line editing work."""

    def __init__(self, path: str) -> None:
        self.users = os.open(path, os.O_RDWR | os.O_NOCTTY)
        self._modes = termios.tcgetattr(self.users)
        self.reading, self.writing = os.openpty()
        tty.setraw(self.writing)  # the user's terminal translates line ends
        termios.tcsetwinsize(self.writing, termios.tcgetwinsize(self.users))

    def show(self, chunk: bytes) -> None:
        with contextlib.suppress(OSError):  # it may have been closed
            while chunk:
                chunk = chunk[os.write(self.users, chunk) :]

    def close(self) -> None:
        with contextlib.suppress(termios.error):  # a job that is killed at a prompt leaves echo off
            termios.tcsetattr(self.users, termios.TCSADRAIN, self._modes)
        for descriptor in (self.users, self.reading, self.writing):
            os.close(descriptor)
