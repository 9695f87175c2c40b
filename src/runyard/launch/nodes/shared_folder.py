"""Waiting for what another node writes, and showing it that this one lives."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from runyard.base.files import revalidate
from runyard.store import records
from runyard.store.launchers import beat

_POLL_SECONDS = 0.05
R = TypeVar("R")


def wait_for(condition: Callable[[], R], seconds: float) -> R:
    """Its first true value, or its last."""
    began = time.monotonic()
    while not (value := condition()) and (waited := time.monotonic() - began) < seconds:
        time.sleep(min(0.5, _POLL_SECONDS + waited / 10))
    return value


def read_fresh(path: Path, kind: type[R]) -> R | None:
    revalidate(path.parent.parent, path.parent)
    return records.read(path, kind)


def last_beat(path: Path) -> int:
    """To be compared only with itself, since the nodes' clocks may differ."""
    with contextlib.suppress(OSError), path.open("rb") as file:  # opening it passes NFS's cache by
        return os.fstat(file.fileno()).st_mtime_ns
    return 0


@contextlib.contextmanager
def heartbeat(path: Path, interval: float) -> Iterator[None]:
    ended = threading.Event()

    def keep_beating() -> None:
        while not ended.wait(interval):
            beat(path)

    threading.Thread(target=keep_beating, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
