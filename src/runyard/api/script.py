"""What a script can ask of its run. Outside a run, each function does something harmless."""

import functools
import json
import os
import signal
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runyard.base.console import notice
from runyard.spec.secrets import Secrets
from runyard.spec.values import flatten, merge
from runyard.store.metrics import FIRST_STEP_VARIABLE, MetricsWriter, StepCounter, numbers_in
from runyard.store.run import ATTEMPT_VARIABLE, Attempt

_logging = threading.Lock()
_stop_signalled = threading.Event()


def config(defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The run's config, laid over `defaults`. Outside a run, the defaults alone."""
    path = os.environ.get("RUNYARD_CONFIG")  # a restored run has this too
    given = json.loads(Path(path).read_bytes()) if path and os.path.isfile(path) else {}
    return merge(defaults or {}, Secrets.from_environment().reveal(given))


def output_dir() -> Path:
    """The run's own folder for results, which is kept across attempts. Outside a run, the current folder."""
    return Path(os.environ.get("RUNYARD_OUTPUT") or Path.cwd())


def log(values: Mapping[str, Any] | None = None, /, step: int | None = None, **more: Any) -> None:
    """Record numbers, which may be one-element tensors. Without `step`, it advances when a name repeats."""
    if (attempt := _attempt()) is None or os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0":
        return
    given = {name: _unwrapped(value) for name, value in flatten({**(values or {}), **more}).items()}
    found = numbers_in(given)
    for name in given.keys() - found.keys():
        _warn_once(f"runyard.log records only numbers, so it leaves out {name}.")
    with _logging:
        try:
            writer, steps = _recorder(attempt.folder)
            writer.write_rows([steps.row(found if step is None else {**found, "step": int(step)})])
        except OSError as error:  # not a reason to lose the training
            _warn_once(f"runyard.log could not write {error.filename}: {error.strerror}.")


def should_stop() -> bool:
    """Whether the run has been told to end, so that the script should save and exit.

    From the first call on, SIGTERM and SIGINT only make this true, unless the script handles them itself.
    """
    if (attempt := _attempt()) is None:
        return False
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, functools.partial(_note_signal, attempt))
    return _stop_signalled.is_set() or attempt.stopping_path.exists()


def _note_signal(attempt: Attempt, number: int, _frame: object) -> None:
    _stop_signalled.set()
    # The signal may not have come through the supervisor, which must not take exit code 0 for success.
    attempt.stopping_path.touch()


def _attempt() -> Attempt | None:
    folder = os.environ.get(ATTEMPT_VARIABLE, "")
    return Attempt.at(folder) if os.path.isdir(folder) else None


@functools.cache
def _recorder(folder: str) -> tuple[MetricsWriter, StepCounter]:
    return MetricsWriter(Attempt.at(folder)), StepCounter(int(os.environ.get(FIRST_STEP_VARIABLE, "1")))


@functools.cache
def _warn_once(message: str) -> None:
    notice(f"warning: {message}")


def _unwrapped(value: Any) -> Any:
    try:
        return value.item()
    except (AttributeError, ValueError, RuntimeError, TypeError):
        return value
