"""One process that a supervisor started, with its log."""

import contextlib
import fcntl
import os
import re
import subprocess
import time

from runyard.launch.job_log import JobLog
from runyard.store.pulse import PulseReader

_CHUNK = 1 << 20
_TAIL_BYTES = 8192
_STEP = re.compile(r"""\b(?:global_)?(?:step|iter(?:ation)?)["']?\s*[=: ]\s*(\d{1,18})""", re.IGNORECASE)


class Rank:
    def __init__(
        self, number: int, process: subprocess.Popen[bytes], log: JobLog, pulse: PulseReader
    ) -> None:
        assert process.stdout is not None
        self.number, self.process, self.log, self.pulse = number, process, log, pulse
        self.output = process.stdout.fileno()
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
        """Move what it has printed to the log, and return that. None if nothing was there."""
        try:
            chunk = os.read(self.output, _CHUNK)
        except BlockingIOError:
            return None
        if not chunk:
            return None
        self.printed_at = time.monotonic()
        logged = self.log.write(chunk)
        self._tail = (self._tail + logged[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        return logged

    def last_lines(self) -> list[str]:
        return [line for line in self._tail.decode(errors="replace").splitlines() if line.strip()]

    def step(self) -> int | None:
        """From its pulse, else from what it printed last."""
        if (step := self.pulse.read().step) is not None:
            return step
        printed = _STEP.findall(self._tail.decode(errors="replace"))
        return int(printed[-1]) if printed else None
