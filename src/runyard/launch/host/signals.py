"""Signals as flags, and a descriptor that wakes a waiting loop when one arrives or a child ends."""

import contextlib
import os
import select
import signal

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
KILL_NOW = signal.SIGUSR2


class Signals:
    def __init__(self) -> None:
        self.received: int | None = None
        self.repeats = 0
        self.kill_now = False
        self.wakeup, self._writer = os.pipe()
        os.set_blocking(self.wakeup, False)
        os.set_blocking(self._writer, False)
        self._earlier_wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        handled = [number for number in STOP_SIGNALS if number != signal.SIGHUP or not _is_ignored(number)]
        self._earlier = {
            number: signal.signal(number, self._note) for number in (*handled, KILL_NOW, signal.SIGCHLD)
        }
        # A launcher blocks these for its supervisor, which could not yet record them while starting.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*STOP_SIGNALS, KILL_NOW))

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.wakeup, 4096)

    def wake(self) -> None:
        """From another thread."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._writer, b"\0")

    def sleep(self, seconds: float) -> None:
        select.select([self.wakeup], [], [], seconds)
        self.drain()

    def restore(self) -> None:
        os.close(signal.set_wakeup_fd(self._earlier_wakeup))
        os.close(self.wakeup)
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: object) -> None:
        if number == KILL_NOW:
            self.kill_now = True
            self.received = self.received or signal.SIGTERM
        elif number != signal.SIGCHLD:
            self.repeats += self.received is not None and number == signal.SIGINT
            self.received = self.received or number


def _is_ignored(number: int) -> bool:
    """As SIGHUP is under `nohup`."""
    return signal.getsignal(number) == signal.SIG_IGN
