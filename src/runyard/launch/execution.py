"""Runs one attempt's job to its end: logs, metrics, heartbeat, limits, and stopping it in good order."""

import contextlib
import fcntl
import os
import select
import shlex
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from runyard.base.errors import RunyardError
from runyard.base.files import file_stamp
from runyard.base.units import format_duration
from runyard.launch.inputs import named_paths
from runyard.launch.job_log import JobLog
from runyard.launch.job_setting import grace_of, place_of, search_path, variables
from runyard.launch.mounts import with_mounts
from runyard.launch.process_tree import ProcessTree
from runyard.launch.scraping import Scraper
from runyard.launch.signals import Signals
from runyard.launch.sweep_rules import TrialReferee
from runyard.launch.worker_calls import worker_command
from runyard.launch.workspace import Workspace
from runyard.spec.job import Command, Job
from runyard.spec.secret_files import learn_from_secret_files
from runyard.spec.secrets import Secrets
from runyard.spec.template import render_command
from runyard.store.launchers import HEARTBEAT_SECONDS, beat
from runyard.store.metrics import LOGGED, counted_rows, last_values
from runyard.store.records import Ending, Start
from runyard.store.run import Attempt
from runyard.store.steps import FIRST_STEP_VARIABLE
from runyard.store.sweeps import Sweep

COMMAND_GRACE_SECONDS = 10.0
RECIPE_GRACE_SECONDS = 600.0  # it saves at its next step boundary, and a step can be long

_TICK_SECONDS = 0.1
_FILE_POLL_SECONDS = 2.0
_CHUNK = 1 << 20
_CANNOT_RUN = 127


@dataclass(frozen=True)
class Verdict:
    status: Ending
    reason: str = ""
    exit_code: int | None = None
    may_retry: bool = False


class Execution:
    def __init__(
        self, attempt: Attempt, start: Start, secrets: Secrets, signals: Signals, log: JobLog
    ) -> None:
        self._attempt = attempt
        self._start = start
        self._secrets = secrets
        self._signals = signals
        self._log = log
        self._record = attempt.run.record()
        request = attempt.request()
        self._code = request.code
        self._recorded_job = request.job
        self._job = secrets.reveal(request.job)
        self._workspace = Workspace.of(attempt.run, self._code)
        self._revealed = self._workspace.learn_secrets(secrets, self._record.file) if self._workspace else {}
        if self._code is not None and self._workspace is None:
            learn_from_secret_files(Path(self._job.directory), os.listdir(self._job.directory), secrets)
        log.hide(secrets)
        self._ran_before = any((other.path / "config.json").exists() for other in attempt.run.attempts()[:-1])
        self._continues = self._ran_before and (self._job.recipe is not None or self._job.resume is not None)
        self._stop: Verdict | None = None
        self._kill_at = float("inf")

    def run(self) -> Verdict:
        self._attempt.run.output_dir.mkdir(exist_ok=True)
        first_step = int(last_values(self._attempt.run).get("step") or 0) + 1 if self._continues else 1
        scraper = None if self._job.recipe else Scraper(self._attempt, self._job.metric_patterns, first_step)
        referee = self._referee()
        try:
            argv, cwd, env = self._arrange()
            env[FIRST_STEP_VARIABLE] = str(first_step)
            if (stop := self._requested_stop()) is not None:
                return stop
            (self._attempt.path / "config.json").write_bytes(msgspec.json.encode(self._recorded_job.config))
            try:
                tree = ProcessTree(argv, cwd, env)
            except OSError as error:
                return Verdict("failed", f"could not start {argv[0]}: {error.strerror}", _CANNOT_RUN)
            try:
                self._watch(tree, scraper, referee)
            finally:
                tree.close()
            while self._pump(tree, scraper):
                pass
            if scraper is not None:
                scraper.feed(self._log.flush())
                scraper.finish()
            if referee is not None:
                referee.verdict()  # later trials are measured against this one's last values too
            return self._verdict(tree.root.returncode)
        finally:
            if self._workspace is not None and self._attempt.is_newest():
                self._workspace.take_back()

    def _arrange(self) -> tuple[list[str], Path, dict[str, str]]:
        job, attempt = self._job, self._attempt
        if self._workspace is not None:
            self._workspace.take_back()  # from an attempt that was killed
        cwd, python_variables = place_of(job, self._workspace) if self._code else (attempt.path, {})
        env = {**variables(attempt, self._record, job, self._start), **python_variables, "PWD": str(cwd)}
        if self._workspace is not None:
            self._workspace.lend_data(named_paths(job), self._secrets, self._revealed)
        if self._secrets.reveal(self._recorded_job.config) != self._recorded_job.config:
            env |= self._secrets.handover()  # for the worker, and for runyard.config()
        if job.recipe is not None:
            argv = worker_command("train", attempt.folder)
            if self._code is not None:
                env["PYTHONPATH"] = search_path(str(cwd), env.get("PYTHONPATH"))
        else:
            command = _command(job, self._continues)
            command = self._workspace.redirect(command) if self._workspace else command
            argv = [shutil.which("bash") or "/bin/sh", "-c", command] if isinstance(command, str) else command
            if self._continues:
                env["RUNYARD_RESUMING"] = "1"
            elif self._ran_before:
                self._log.say(
                    "the job has no `resume:`, so its command starts over. The files that it wrote are kept."
                )
        return with_mounts(argv, cwd, job, attempt, self._record, self._secrets), cwd, env

    def _referee(self) -> TrialReferee | None:
        if self._record.trial is None:
            return None
        sweep = Sweep(self._attempt.run.path.parent, self._record.trial.sweep)
        rules = sweep.record() if sweep.exists() else None
        if rules is None or (rules.early_stop is None and rules.target is None):
            return None
        earlier = {row["step"] for row in counted_rows(self._attempt.run) if rules.metric in row}
        return TrialReferee(self._attempt, sweep, rules, sorted(earlier) if self._continues else [])

    def _watch(self, tree: ProcessTree, scraper: Scraper | None, referee: TrialReferee | None) -> None:
        with contextlib.suppress(AttributeError, OSError):  # Linux only; fewer wake-ups for a loud job
            fcntl.fcntl(tree.output, fcntl.F_SETPIPE_SZ, _CHUNK)
        began = last_sign = next_tick = time.monotonic()
        next_beat, next_files = began + HEARTBEAT_SECONDS, began + _FILE_POLL_SECONDS
        waiting_on = [self._signals.wakeup, tree.output]
        logged = file_stamp(self._attempt.path / LOGGED)
        while tree.root.poll() is None or (
            self._stop and time.monotonic() < self._kill_at and tree.members()
        ):
            ready = select.select(waiting_on, [], [], _TICK_SECONDS)[0]
            self._signals.drain()
            now = time.monotonic()
            if tree.output in ready:
                last_sign = now
                if not self._pump(tree, scraper):
                    waiting_on.remove(tree.output)
            if now < next_tick and self._signals.wakeup not in ready:
                continue
            next_tick = now + _TICK_SECONDS
            if now >= next_beat:
                next_beat = now + HEARTBEAT_SECONDS
                beat(self._attempt.heartbeat_path)
                tree.members()  # reaps orphans that have ended
            if scraper is not None and now >= next_files:
                scraper.poll_files()
                next_files = now + max(
                    _FILE_POLL_SECONDS, 100 * (time.monotonic() - now)
                )  # of a large folder
            if self._job.hang_timeout and logged != (logged := file_stamp(self._attempt.path / LOGGED)):
                last_sign = now
            if self._stop is None and tree.root.poll() is None:
                stop = self._requested_stop() or self._broken_limit(now - began, now - last_sign)
                if stop is None and referee is not None and (reason := referee.verdict()):
                    stop = Verdict("stopped", reason)
                if stop is not None:
                    self._begin_stop(tree, stop, now)
            if self._stop is not None and (now >= self._kill_at or self._signals.kill_now):
                return

    def _pump(self, tree: ProcessTree, scraper: Scraper | None) -> bool:
        """Move what the job has printed to the log. False once nothing more is there."""
        try:
            chunk = os.read(tree.output, _CHUNK)
        except BlockingIOError:
            return False
        logged = self._log.write(chunk)
        if scraper is not None:
            scraper.feed(logged)
        return bool(chunk)

    def _requested_stop(self) -> Verdict | None:
        if not self._attempt.is_newest():
            return Verdict("interrupted", f"attempt {self._attempt.number + 1} took the run over")
        if self._attempt.cancel_path.exists():
            return Verdict("cancelled")
        if self._signals.received is not None:
            return Verdict("interrupted", f"by {signal.Signals(self._signals.received).name}")
        return None

    def _broken_limit(self, elapsed: float, silent: float) -> Verdict | None:
        if (limit := self._job.resources.time) is not None and elapsed >= limit:
            return Verdict("failed", f"it reached its time limit of {format_duration(limit)}")
        if (limit := self._job.hang_timeout) is not None and silent >= limit:
            return Verdict(
                "failed", f"it printed and logged nothing for {format_duration(limit)}", may_retry=True
            )
        return None

    def _begin_stop(self, tree: ProcessTree, stop: Verdict, now: float) -> None:
        self._stop = stop
        saves = self._job.recipe is not None and not stop.may_retry  # a hung step never reaches its boundary
        default = RECIPE_GRACE_SECONDS if saves else COMMAND_GRACE_SECONDS
        self._kill_at = now + (grace_of(self._job) or default)
        beat(self._attempt.stopping_path)
        tree.send(signal.SIGINT if self._signals.received == signal.SIGINT else signal.SIGTERM)

    def _verdict(self, returncode: int) -> Verdict:
        code = 128 - returncode if returncode < 0 else returncode
        # A recipe exits 0 only when it is finished. A command may do so because it was told to stop.
        if self._stop is not None and not (code == 0 and self._job.recipe is not None):
            return Verdict(self._stop.status, self._stop.reason, code, self._stop.may_retry)
        if code == 0 and self._attempt.stopping_path.exists() and self._job.recipe is None:
            return Verdict("interrupted", "by a signal", code, may_retry=True)
        if code == 0:
            return (
                Verdict("failed", self._log.failure, code) if self._log.failure else Verdict("done", "", code)
            )
        name = signal.Signals(code - 128).name if code - 128 in set(signal.Signals) else None
        if name in ("SIGINT", "SIGTERM", "SIGHUP"):
            return Verdict("interrupted", f"by {name}", code, may_retry=True)
        reason = f"killed by {name}" if name else f"exit code {code}"
        if name == "SIGKILL" and self._job.recipe is not None:  # Linux kills before Python can report
            from runyard.train.memory import REMEDY

            reason += f", perhaps for want of memory. {REMEDY}"
        with contextlib.suppress(OSError):
            reason = self._secrets.scrub(self._attempt.failure_path.read_text(encoding="utf-8")) or reason
        return Verdict("failed", reason, code, may_retry=True)


def _command(job: Job, continues: bool) -> Command:
    config = job.spelled_config()
    resume = job.resume if continues else None
    template = (resume and resume.command) or job.command
    if template is None:
        raise RunyardError("the job has no command.")
    command = render_command(template, config)
    extra = list(render_command(resume.args, config)) if resume else []
    if isinstance(command, str):
        return f"{command.rstrip()} {shlex.join(extra)}" if extra else command
    return command + extra
