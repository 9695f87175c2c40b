"""`logs`, and reading a log while it grows."""

import os
import sys
import time
from collections.abc import Iterator

import click

from runyard.cli.completion import run_argument
from runyard.store.home import Home
from runyard.store.run import Attempt, Run
from runyard.store.status import LIVE, state_of

_CHUNK = 1 << 20
_TAIL_BYTES_A_LINE = 2000


@click.command()
@run_argument
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
@click.option(
    "--lines", "-n", type=click.IntRange(min=0), metavar="N", help="Start with only the last N lines."
)
def logs(reference: str, follow: bool, lines: int | None) -> None:
    """Print what a run has printed, over all its attempts."""
    run = Home.find().run(reference)
    follower = LogFollower(run, 1)
    if lines is not None:
        follower.skip_to_last(lines)
    while True:
        is_live = follow and state_of(run).status in LIVE
        for chunk in follower.read():
            sys.stdout.buffer.write(chunk)
        sys.stdout.flush()
        if not is_live:
            return
        time.sleep(0.2)


class LogFollower:
    def __init__(self, run: Run, first_attempt: int) -> None:
        self._attempt = Attempt(run, first_attempt)
        self._offset = 0

    def skip_to_last(self, lines: int) -> None:
        self._attempt = self._attempt.run.latest()
        size, tail = _tail(self._attempt, lines)
        self._offset = size - len(b"".join(tail))

    def read(self) -> Iterator[bytes]:
        """What has been added since the last call."""
        while True:
            is_last = self._attempt.is_newest()
            if self._attempt.log_path.exists():
                with self._attempt.log_path.open("rb") as file:
                    file.seek(self._offset)
                    end = os.fstat(file.fileno()).st_size
                    while self._offset < end and (chunk := file.read(_CHUNK)):
                        self._offset += len(chunk)
                        yield chunk
            if is_last:
                return
            self._attempt, self._offset = Attempt(self._attempt.run, self._attempt.number + 1), 0
            yield f"runyard: attempt {self._attempt.number}\n".encode()


def last_lines(run: Run, lines: int) -> list[str]:
    """The last that the job itself printed."""
    texts = [line.decode(errors="replace").rstrip() for line in _tail(run.latest(), lines + 5)[1]]
    return [text[:300] for text in texts if text and not text.startswith("runyard: ")][-lines:]


def _tail(attempt: Attempt, lines: int) -> tuple[int, list[bytes]]:
    """The log's size, and its last lines."""
    if not attempt.log_path.exists():
        return 0, []
    with attempt.log_path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - lines * _TAIL_BYTES_A_LINE))
        found = file.readlines()
        return file.tell(), found[max(0, len(found) - lines) :]
