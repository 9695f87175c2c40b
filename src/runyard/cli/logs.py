"""`logs`, and reading a log while it grows."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from runyard.base.errors import UserError
from runyard.cli.completion import run_argument
from runyard.launch.backend.interface import refresh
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
@click.option(
    "--rank",
    "-r",
    default="0",
    metavar="N|all",
    help="Print this rank's log; the default is rank 0.",
)
def logs(reference: str, follow: bool, lines: int | None, rank: str) -> None:
    """Print what a run has printed, over all its attempts."""
    refresh(home := Home.find())
    run = home.run(reference)
    followers = [LogFollower(run, 1, number) for number in _ranks_named(rank, run)]
    for follower in followers if lines is not None else ():
        follower.skip_to_last(lines or 0)
    while True:
        if follow:
            refresh(home)
        is_live = follow and state_of(run).status in LIVE
        for follower in followers:
            for chunk in follower.read_labelled(is_last=not is_live) if rank == "all" else follower.read():
                sys.stdout.buffer.write(chunk)
        sys.stdout.flush()
        if not is_live:
            return
        time.sleep(0.2)


def _ranks_named(text: str, run: Run) -> list[int]:
    if text == "0":
        return [0]
    wanted = run.record().job.resources
    written = (rank for attempt in run.attempts() for rank in attempt.rank_logs())
    ranks = sorted({*range(wanted.nodes * wanted.local_ranks), *written})
    if text != "all" and text not in map(str, ranks):
        known = f"ranks 0 to {ranks[-1]}" if ranks[-1] else "only rank 0"
        raise UserError(f"--rank {text}: run {run.id} has {known}. Give a number, or `all`.")
    return ranks if text == "all" else [int(text)]


class LogFollower:
    def __init__(self, run: Run, first_attempt: int, rank: int = 0) -> None:
        self._attempt = Attempt(run, first_attempt)
        self._rank = rank
        self._offset = 0
        self._partial = b""

    def skip_to_last(self, lines: int) -> None:
        self._attempt = self._attempt.run.latest()
        size, tail = _tail(self._attempt.log_of(self._rank), lines)
        self._offset = size - len(b"".join(tail))

    def read(self) -> Iterator[bytes]:
        """What has been added since the last call."""
        while True:
            is_last = self._attempt.is_newest()
            if (path := self._attempt.log_of(self._rank)).exists():
                with path.open("rb") as file:
                    file.seek(self._offset)
                    end = os.fstat(file.fileno()).st_size
                    while self._offset < end and (chunk := file.read(_CHUNK)):
                        self._offset += len(chunk)
                        yield chunk
            if is_last:
                return
            self._attempt, self._offset = Attempt(self._attempt.run, self._attempt.number + 1), 0
            yield f"runyard: attempt {self._attempt.number}\n".encode()

    def read_labelled(self, *, is_last: bool) -> Iterator[bytes]:
        """Whole lines, each after its rank."""
        label = b"[rank %d] " % self._rank
        for chunk in self.read():
            *lines, self._partial = (self._partial + chunk).split(b"\n")
            yield b"".join(label + line + b"\n" for line in lines)
            if len(self._partial) > _CHUNK:
                yield self._rest(label)
        if is_last and self._partial:
            yield self._rest(label)

    def _rest(self, label: bytes) -> bytes:
        line, self._partial = self._partial, b""
        return label + line + b"\n"


def last_lines(run: Run, lines: int) -> list[str]:
    """The last that the job itself printed: of several ranks, the one at fault."""
    attempt = run.latest()
    rank = incident.suspects[0] if (incident := attempt.incident()) and incident.suspects else 0
    own = len(incident.evidence) if incident else 0
    texts = [
        line.decode(errors="replace").rstrip() for line in _tail(attempt.log_of(rank), lines + own + 5)[1]
    ]
    return [text[:300] for text in texts if text and not text.startswith("runyard: ")][-lines:]


def _tail(path: Path, lines: int) -> tuple[int, list[bytes]]:
    """The log's size, and its last lines."""
    if not path.exists():
        return 0, []
    with path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - lines * _TAIL_BYTES_A_LINE))
        found = file.readlines()
        return file.tell(), found[max(0, len(found) - lines) :]
