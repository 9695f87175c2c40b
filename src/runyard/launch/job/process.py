"""A process that a supervisor started, and its log: what it prints, without secrets, in bounded memory."""

import contextlib
import fcntl
import os
import re
import subprocess
import time
from pathlib import Path

from runyard.base.pulse import PulseReader
from runyard.launch.job.terminal import Terminal
from runyard.spec.secret_stream import SecretStream, UnknownSecretStream
from runyard.spec.secrets import Secrets


class JobLog:
    def __init__(self, path: Path, secrets: Secrets) -> None:
        self.failure: str | None = None
        self._path = path
        self._file = path.open("ab", buffering=0)
        self._at_line_start = True
        self._logged = SecretStream(secrets)
        self._unknown = UnknownSecretStream()
        self._measured = SecretStream(secrets, for_metrics=True)

    def hide(self, secrets: Secrets) -> None:
        self._logged.hide(secrets)
        self._measured.hide(secrets)

    def write(self, chunk: bytes) -> bytes:
        """Returns what was logged."""
        if chunk:
            self._at_line_start = chunk.endswith(b"\n")
        logged = self._unknown.feed(self._logged.feed(chunk))
        self._append(logged)
        return logged

    def for_metrics(self, chunk: bytes) -> bytes:
        """The job's output with every name and number as it was printed."""
        return self._measured.feed(chunk)

    def flush(self) -> bytes:
        """Returns the rest of `for_metrics`."""
        self._append(self._unknown.feed(self._logged.feed(b"", is_last=True), is_last=True))
        return self._measured.feed(b"", is_last=True)

    def say(self, message: str) -> None:
        """Add a line of runyard's own."""
        self.write(("" if self._at_line_start else "\n").encode() + os.fsencode(f"runyard: {message}\n"))

    def close(self) -> None:
        self.flush()
        self._file.close()

    def _append(self, chunk: bytes) -> None:
        try:
            while chunk:
                chunk = chunk[self._file.write(chunk) :]
        except OSError as error:  # the job may still be able to finish, so its output is drained
            self.failure = f"could not write {self._path}: {error.strerror}"


_CHUNK = 1 << 20
_TAIL_BYTES = 8192
_STEP = re.compile(r"""\b(?:global_)?(?:step|iter(?:ation)?)["']?\s*[=: ]\s*(\d{1,18})""", re.IGNORECASE)


class RankProcess:
    def __init__(
        self,
        number: int,
        process: subprocess.Popen[bytes],
        log: JobLog,
        pulse: PulseReader,
        terminal: Terminal | None = None,
    ) -> None:
        self.number, self.process, self.log, self.pulse = number, process, log, pulse
        self._terminal = terminal
        if terminal is None:
            assert process.stdout is not None
            self.output = process.stdout.fileno()
        else:
            self.output = terminal.reading
        self.printed_at = time.monotonic()
        self._tail = b""
        os.set_blocking(self.output, False)
        with contextlib.suppress(AttributeError, OSError):  # Linux only; fewer wake-ups for a loud job
            fcntl.fcntl(self.output, fcntl.F_SETPIPE_SZ, _CHUNK)

    @property
    def exit_code(self) -> int | None:
        code = self.process.returncode
        return code if code is None or code >= 0 else 128 - code

    def pump(self) -> bytes | None:
        """Move what it has printed to the log, and return it for its metrics. None if nothing was there."""
        try:
            chunk = os.read(self.output, _CHUNK)
        except BlockingIOError:
            return None
        if not chunk:
            return None
        self.printed_at = time.monotonic()
        if self._terminal is not None:
            self._terminal.show(chunk)
        logged = self.log.write(chunk)
        self._tail = (self._tail + logged[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        return self.log.for_metrics(chunk)

    def last_lines(self) -> list[str]:
        return [line for line in self._tail.decode(errors="replace").splitlines() if line.strip()]

    def step(self) -> int | None:
        """From its pulse, else from what it printed last."""
        if (step := self.pulse.read().step) is not None:
            return step
        printed = _STEP.findall(self._tail.decode(errors="replace"))
        return int(printed[-1]) if printed else None
