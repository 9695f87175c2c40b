"""Stores the settings and samples that the hook in a job's Python hands over, with their secrets hidden."""

import ast
import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from runyard.launch.job.shell_places import read_notes
from runyard.launch.supervisor.tensorboard_events import EventFiles, open_event_files
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.spec.values import as_text, flatten
from runyard.store.query.reported import contradictions
from runyard.store.reported import write_options, write_reported
from runyard.store.run import Attempt, Run
from runyard.store.samples import SampleWriter
from runyard.store.shell_places import write_shell_places
from runyard.store.sources import Declaration, declare
from runyard.store.sweeps import Sweep

_MOST_SETTINGS = 2000
_POLL_SECONDS = 0.1  # of each tick, so that a flood of samples cannot hold up the log


class Inbox:
    def __init__(self, attempt: Attempt, job: Job, secrets: Secrets, say: Callable[[str], None]) -> None:
        self._attempt, self._job, self._say = attempt, job, say
        self._secrets = Secrets(secrets.values)  # a copy, which learns those among the settings
        self._settings: dict[str, Any] = {}
        self._options: dict[str, dict[str, Any]] = {}
        self._said: set[str] = set()
        self._samples = SampleWriter(attempt, self._secrets, self._say_once)
        self._events = EventFiles(attempt, self._samples)
        if metric := _ranked_metric(attempt.run):
            declare(attempt, [Declaration(name=metric, asked=True)])

    def poll(self, folder: Path, seconds: float = _POLL_SECONDS) -> bool:
        """Returns whether it took all that was there."""
        deadline, before, is_done = time.monotonic() + seconds, self._settings, True
        options_before = self._options
        with contextlib.suppress(OSError):  # a full disk shows in the log's own failure
            for name in sorted(name for name in os.listdir(folder) if name.startswith("report-")):
                if not (is_done := time.monotonic() < deadline):
                    break
                line, _, content = (folder / name).read_bytes().partition(b"\n")
                (folder / name).unlink()
                with contextlib.suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError):
                    self._take(ast.literal_eval(line.decode()), content)
            if self._settings != before:
                write_reported(self._attempt, self._settings)
            if self._options != options_before:
                write_options(self._attempt, self._options)
        return is_done

    def poll_files(self, folder: Path, processes: list[psutil.Process]) -> None:
        """Files are found first: by the time that one holds anything, the hook has said if it covers it."""
        self._events.find(open_event_files(processes))
        sizes = self._events.sizes()
        if self.poll(folder):
            self._events.read(sizes)

    def finish(self, folder: Path) -> None:
        self.poll(folder, math.inf)
        self.poll_files(folder, [])
        self._events.close()
        for key, value in contradictions(self._job, self._settings).items():
            self._say_once(
                f"warning: the script reported {key}={as_text(value)}, which is not the value that "
                "this run was given. The run is listed under the reported one"
            )
        with contextlib.suppress(OSError):
            if places := read_notes(folder, self._secrets.conceal):
                write_shell_places(self._attempt, places)

    def _take(self, message: dict[str, Any], content: bytes) -> None:
        if "settings" in message:
            added = self._secrets.conceal(flatten(_encodable(message["settings"])))
            merged = {**self._settings, **{self._secrets.scrub(key): value for key, value in added.items()}}
            self._settings = dict(itertools.islice(merged.items(), _MOST_SETTINGS))
        elif "options" in message:
            script, added = _encodable([message["script"], message["options"]])
            self._options = {**self._options, script: {**self._options.get(script, {}), **added}}
        elif "sample" in message:
            sample = content.decode(errors="replace") if message["is_text"] else content
            self._samples.write(message["step"], message["sample"], sample)
        elif "covered" in message:
            self._events.cover(message["covered"])
        elif "events" in message:
            self._events.add(Path(message["events"]))
        else:
            self._say_once(message.get("notice") or f"warning: {message['warning']}")

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._say(f"{self._secrets.scrub(message)}.")


def _ranked_metric(run: Run) -> str | None:
    trial = run.record().trial
    rules = trial and Sweep(run.path.parent, trial.sweep).record_if_whole()
    return rules.metric if rules else None


def _encodable(value: Any) -> Any:
    """An argument that is not UTF-8 holds surrogates, which JSON cannot."""
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_encodable, value))
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
