"""Carries out a submission, and tells the person at the terminal how it goes."""

import contextlib
import os
import sys
from collections.abc import Sequence

from runyard.base.console import notice
from runyard.base.units import count, format_duration
from runyard.cli.files import what_it_wrote
from runyard.cli.logs import LogFollower, last_lines
from runyard.cli.output import cell, print_json, short_path, visible
from runyard.cli.piped_input import REMEDY, input_is_waiting
from runyard.cli.progress import ProgressDisplay
from runyard.launch.backend.interface import Listener
from runyard.launch.submit.submission import Submission
from runyard.store.query.describe import describe_run
from runyard.store.query.results import by_interest
from runyard.store.records import DamagedRecord
from runyard.store.run import Run
from runyard.store.status import SETTLED, Summary, summarize, summarize_all
from runyard.store.sweeps import Sweep

_HEADLINE_METRICS = 4


def carry_out(submission: Submission, *, detached: bool, as_json: bool) -> int:
    """Returns the exit code: 0 only if every run succeeded, or is on its way."""
    backend, handover = submission.backend, submission.handover()
    if detached or not backend.runs_in_foreground:
        backend.submit(handover)
    if detached:
        return _report_queued(submission, as_json=as_json)
    active = handover.runs
    with ProgressDisplay() as display:
        alone = len(submission.runs) == 1 and not submission.sweeps and bool(active)
        listener = (
            _OneRun(active[0], display, as_json, submission.terminal is not None)
            if alone
            else _ManyRuns(submission, len(active), display)
        )
        received = backend.follow(handover, listener)
        if received and not backend.runs_in_foreground:
            names = " ".join(_names(submission))
            display.say(
                f"The work continues on the cluster. To follow: runyard wait {names}. "
                f"To stop: runyard cancel {names}"
            )
            return 128 + received
    if submission.terminal is None and input_is_waiting():
        notice(f"warning: runyard's standard input holds data that no job has read. {REMEDY}")
    succeeded = conclude(submission.runs, submission.sweeps, as_json=as_json)
    return 128 + received if received else int(not succeeded)


def _names(submission: Submission) -> list[str]:
    return [sweep.label for sweep in submission.sweeps] or [str(run.id) for run in submission.runs]


def _report_queued(submission: Submission, *, as_json: bool) -> int:
    names, ended = _names(submission), ((one.run, one.outcome()) for one in submission.attempts)
    refused = [str(run.id) for run, outcome in ended if outcome and outcome.cause == "unsubmitted"]
    if (queued := len(submission.attempts) - len(refused)) or not refused:
        notice(f"Queued {count(queued, 'run')}. To wait: runyard wait {' '.join(names)}")
    if refused:
        listed = ", ".join(refused[:20]) + (", ..." if len(refused) > 20 else "")
        notice(f"{count(len(refused), 'run')} not submitted: {listed}.")
        notice(f"To try again: runyard resume {' '.join(names)}")
    if as_json:
        print_json([describe_run(summary) for summary in summarize_all(submission.runs)])
    else:
        print("\n".join(names))
    return int(bool(refused))


def conclude(runs: Sequence[Run], sweeps: Sequence[Sweep], *, as_json: bool) -> bool:
    from runyard.cli.ranking import print_ranking

    summaries = summarize_all(runs)
    if as_json:
        print_json([describe_run(summary) for summary in summaries])
    else:
        with contextlib.suppress(BrokenPipeError):
            for sweep in sweeps:
                print_ranking(sweep)
    done = [one for one in summaries if one.state.status == "done" and not one.record.job.recipe]
    if done and not as_json and not any(summary.metrics for summary in summaries):
        from runyard.printed.stored_log import advice_on_no_metrics

        notice(advice_on_no_metrics(done[0].run))
    unfinished = [summary for summary in summaries if summary.state.status not in SETTLED]
    if unfinished and (len(summaries) > 1 or sweeps):
        notice(f"\n{len(unfinished)} of {count(len(summaries), 'run')} did not succeed:")
        for summary in [item for item in unfinished if item.state.cause != "unstarted"][:20]:
            said = last_lines(summary.run, 1) if summary.state.status == "failed" else []
            notice(f"  {ending(summary)}" + "".join(f": {visible(line)}" for line in said))
        names = [sweep.label for sweep in sweeps] or [str(summary.run.id) for summary in unfinished]
        notice(f"To finish them: runyard resume {' '.join(names)}")
    return not unfinished and len(summaries) == len(runs)


def ending(summary: Summary, metric: str | None = None) -> str:
    """One line on how a run ended."""
    state = summary.state
    line = f"run {summary.run.id} ({visible(summary.record.job.name)}) {state.status}"
    if state.seconds:
        line += f" {'in' if state.status == 'done' else 'after'} {format_duration(state.seconds)}"
    if state.status != "done":
        return f"{line}: {visible(state.reason)}" if state.reason else line
    names = [name for name in summary.metrics if name == metric or (metric is None and name != "step")]
    if summary.record.job.recipe and metric is None:
        names = [name for name in names if name.endswith("/loss")]
    else:
        names = by_interest(names)
    results = " ".join(
        f"{visible(name)}={cell(summary.metrics[name]) or 'nan'}" for name in names[:_HEADLINE_METRICS]
    )
    return f"{line}: {results}" if results else line


class _Watcher(Listener):
    def __init__(self, display: ProgressDisplay) -> None:
        self._display = display
        self._told: set[tuple[int, str]] = set()

    def waiting(self, run: Run, reason: str) -> None:
        if (run.id, reason) not in self._told:
            self._told.add((run.id, reason))
            self._display.say(f"run {run.id} is queued, waiting {visible(reason)}")

    def stopping(self) -> None:
        self._display.say("Stopping; a recipe saves first. Press Ctrl-C again to kill at once.")


class _OneRun(_Watcher):
    """Shows the run's log as it grows. A command's output is the result, so it goes to standard output."""

    def __init__(self, run: Run, display: ProgressDisplay, as_json: bool, has_terminal: bool) -> None:
        super().__init__(display)
        self._has_terminal = has_terminal  # so the job prints there itself
        self._is_recipe = run.record().job.recipe is not None
        self._stream = sys.stderr if as_json or self._is_recipe else sys.stdout
        self._follower = LogFollower(run, run.latest().number)
        self._partial = b""

    def started(self, run: Run) -> None:
        self._display.say(f"run {run.id} ({visible(run.record().job.name)}) in {short_path(run.folder)}")
        if self._is_recipe and not self._has_terminal:
            self._display.add_run(run)

    def tick(self) -> None:
        for chunk in () if self._has_terminal else self._follower.read():
            if self._is_recipe and self._display.is_live:
                *lines, self._partial = (self._partial + chunk).split(b"\n")
                for line in lines:
                    if not line.startswith(b"step "):  # the bar shows those
                        self._display.say(line.decode(errors="replace"))
            else:
                self._echo(chunk)
        self._display.refresh()

    def ended(self, run: Run) -> None:
        with contextlib.suppress(DamagedRecord, FileNotFoundError):
            self.tick()
            self._display.remove_run(run)
            summary = summarize(run)
            self._display.say(ending(summary))
            if not self._is_recipe and (wrote := what_it_wrote(run)):
                self._display.say(wrote)
            if summary.state.status in ("interrupted", "lost"):
                self._display.say(f"To continue it: runyard resume {run.id}")

    def _echo(self, chunk: bytes) -> None:
        try:
            self._stream.buffer.write(chunk)
            self._stream.flush()
        except OSError:  # the reader has gone, as under `| head`; the run is still recorded
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


class _ManyRuns(_Watcher):
    """A line for each start and end, and the last of a failed run's log at once."""

    def __init__(self, submission: Submission, total: int, display: ProgressDisplay) -> None:
        super().__init__(display)
        self._total, self._ended = total, 0
        self._metric = next((sweep.record().metric for sweep in submission.sweeps), None)
        for sweep in submission.sweeps:
            rules = sweep.record()
            display.say(f"sweep {sweep.label} ({visible(rules.name)}): {count(len(rules.runs), 'trial')}")

    def started(self, run: Run) -> None:
        if self._display.is_live:
            self._display.add_run(run)
        else:
            self._display.say(f"run {run.id} started")

    def tick(self) -> None:
        self._display.set_count(self._ended, self._total)
        self._display.refresh()

    def ended(self, run: Run) -> None:
        self._ended += 1
        self._display.remove_run(run)
        with contextlib.suppress(DamagedRecord, FileNotFoundError):
            summary = summarize(run)
            if summary.state.cause != "unstarted":
                self._display.say(f"[{self._ended}/{self._total}] {ending(summary, self._metric)}")
            if summary.state.status == "failed" and (lines := last_lines(run, 5)):
                self._display.say(
                    "\n".join(
                        [
                            *(f"  | {visible(line)}" for line in lines),
                            f"  the whole log: runyard logs {run.id}",
                        ]
                    )
                )
