"""What a script can ask of its run. Outside a run, each function does something harmless."""

import functools
import json
import os
import signal
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runyard.api.media import sample_of
from runyard.base.console import notice_once
from runyard.spec.secrets import Secrets
from runyard.spec.values import flatten, merge
from runyard.store.metrics import FIRST_STEP_VARIABLE, MetricsWriter, StepCounter, numbers_in
from runyard.store.run import ATTEMPT_VARIABLE, Attempt
from runyard.store.samples import SampleWriter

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
    """Record numbers, which may be one-element tensors, and pictures, texts and tables as samples.

    Without `step`, it advances when a name repeats.
    """
    if (attempt := _attempt()) is None or not _is_rank_zero():
        return
    given = {name: _unwrapped(value) for name, value in flatten({**(values or {}), **more}).items()}
    found = numbers_in(given)
    others = {name: sample_of(value) for name, value in given.items() if name not in found}
    with _logging:
        try:
            writer, steps, samples = _recorder(attempt.folder)
            counted = {**dict.fromkeys(others, -1.0), **found}  # a sample's name can repeat too
            row = steps.row(counted if step is None else {**counted, "step": int(step)})
            if found:
                writer.write_rows([{name: row[name] for name in row if name == "step" or name not in others}])
            for name, content in others.items():
                if content is None or not samples.write(int(row["step"]), name, content):
                    notice_once(
                        f"warning: runyard.log leaves out {name}, which is not a number, a picture, "
                        "text or a table."
                    )
        except OSError as error:  # not a reason to lose the training
            notice_once(f"warning: runyard.log could not write {error.filename}: {error.strerror}.")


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


def _is_rank_zero() -> bool:
    """The processes that Lightning starts are told only their local rank."""
    names: tuple[str, ...] = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
    names = names["WORLD_SIZE" not in os.environ :]  # RANK alone may be LoRA's
    rank = next(filter(None, map(os.environ.get, names)), "0")
    return rank == "0" and os.environ.get("LOCAL_RANK", "0") in ("0", "-1")


def _attempt() -> Attempt | None:
    folder = os.environ.get(ATTEMPT_VARIABLE, "")
    return Attempt.at(folder) if os.path.isdir(folder) else None


@functools.cache
def _recorder(folder: str) -> tuple[MetricsWriter, StepCounter, SampleWriter]:
    attempt = Attempt.at(folder)
    return (
        MetricsWriter(attempt, source="runyard.log"),
        StepCounter(int(os.environ.get(FIRST_STEP_VARIABLE, "1"))),
        SampleWriter(attempt, Secrets.from_environment(), notice_once),
    )


def _unwrapped(value: Any) -> Any:
    try:
        return value.item()
    except (AttributeError, ValueError, RuntimeError, TypeError):
        return value
