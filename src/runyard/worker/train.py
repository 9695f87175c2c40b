"""Trains one attempt of a run, and turns how it ended into an exit code."""

import contextlib
import gc
import os
import signal

from runyard.base.console import notice
from runyard.base.errors import OutOfMemory, RunyardError, UserError
from runyard.data.hub_watch import watch_downloads
from runyard.launch.host.exits import failure_of
from runyard.recipes import recipe_class
from runyard.spec.secrets import Secrets
from runyard.store import records
from runyard.store.run import Attempt
from runyard.train import memory


class StopSignals:
    """SIGINT and SIGTERM end the process at once until `defer`, and afterwards only set `received`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferring = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def defer(self) -> None:
        self._deferring = True

    def _handle(self, number: int, _frame: object) -> None:
        if not self._deferring:
            os._exit(128 + number)  # an exception raised inside an import can be swallowed
        self.received = self.received or number


def train(folder: str) -> int:
    signals = StopSignals()
    attempt = Attempt.at(folder)
    try:
        return _train(attempt, signals)
    except RunyardError as error:
        return _fail(attempt, error)
    except OSError as error:
        if error.filename is None or not str(error.filename).startswith(attempt.run.folder):
            raise  # a recipe's own, for which the traceback is the best report
        return _fail(attempt, RunyardError(f"could not use {error.filename}: {error.strerror}."))
    except (MemoryError, RuntimeError) as error:
        operation, is_unrepeatable, _ = str(error).partition(" does not have a deterministic implementation")
        if is_unrepeatable:
            remedy = "To train all the same, without exact resume, add train.deterministic=false."
            return _fail(
                attempt,
                UserError(f"{operation} has no deterministic implementation on this device. {remedy}"),
            )
        if not memory.is_out_of_memory(error):
            raise
        return _fail(attempt, OutOfMemory(f"out of memory. {memory.REMEDY}"))


def _train(attempt: Attempt, signals: StopSignals) -> int:
    gc.disable()  # importing torch makes many objects and little garbage
    from runyard.train.engine.attempt import TrainingAttempt

    gc.freeze()
    gc.enable()
    job = attempt.request().job
    if job.has_own_recipe:
        watch_downloads(attempt.run.record().revisions)
    training = TrainingAttempt(attempt, recipe_class(job.recipe or ""))
    signals.defer()
    finished = training.run(interrupted=lambda: signals.received is not None)
    training.layout.world.leave()
    number = signals.received or signal.SIGTERM  # the signal may have gone to another rank only
    return 0 if finished else 128 + number


def _fail(attempt: Attempt, error: RunyardError) -> int:
    message = Secrets.from_environment().scrub(str(error)).encode(errors="backslashreplace").decode()
    notice(f"error: {message}")
    with contextlib.suppress(OSError):  # the failure may be a full disk
        failure = attempt.failure_of(int(os.environ.get("RANK", "0")))
        records.write(failure, records.Complaint(message, failure_of(error)))
    return error.exit_code
