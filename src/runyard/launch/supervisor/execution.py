"""Runs this node's part of an attempt to its end: processes, logs, metrics and limits."""

import contextlib
import math
import os
import select
import signal
import sys
import threading
import time

from msgspec.structs import replace

from runyard.base.errors import RunyardError
from runyard.base.files import file_stamp, revalidate
from runyard.base.processes import visible_gpus
from runyard.base.pulse import WATCH_VARIABLE, PulseReader
from runyard.base.units import format_duration
from runyard.launch.host.exits import Verdict, failure_of, oom_kills_so_far, verdict_of_exit
from runyard.launch.host.process_tree import ProcessTree
from runyard.launch.host.signals import Signals
from runyard.launch.job.command import JobStart
from runyard.launch.job.process import JobLog, RankProcess
from runyard.launch.job.terminal import Terminal
from runyard.launch.job.variables import COMMAND_GRACE_SECONDS, grace_of
from runyard.launch.nodes.messages import Exit, Go, Stop
from runyard.launch.nodes.peers import Peers
from runyard.launch.nodes.rendezvous import Rendezvous, reserve_port
from runyard.launch.nodes.shared_folder import last_beat, wait_for
from runyard.launch.notices.announce import announce_hang
from runyard.launch.supervisor.early_stop import EarlyStopper
from runyard.launch.supervisor.inbox import Inbox
from runyard.launch.supervisor.leftovers import Leftovers
from runyard.launch.supervisor.mpi_shell import RemoteCommands
from runyard.launch.supervisor.python_watch import PythonWatch
from runyard.launch.supervisor.scraper import Scraper
from runyard.launch.supervisor.usage import UsageSampler
from runyard.launch.watchdog.blame import cut_link
from runyard.launch.watchdog.monitor import Watchdog
from runyard.spec.job import Command
from runyard.spec.secrets import Secrets
from runyard.spec.values import flatten
from runyard.store import records
from runyard.store.launchers import beat
from runyard.store.metrics import FILES, FIRST_STEP_VARIABLE, counted_rows, last_values
from runyard.store.records import Complaint, RankState, Start
from runyard.store.run import Attempt
from runyard.store.sweeps import Sweep
from runyard.store.usage import UsageWriter

_TICK_SECONDS = 0.2
_TRICKLE_BYTES = 4096
_FILE_POLL_SECONDS = 2.0
_LOOK_SECONDS = 1.0
_SIGN_OF_LIFE_SECONDS = 4.0
_LAST_CHUNKS = 16  # what a rank left running may never stop printing


class CannotStart(RunyardError):
    exit_code = 127


def requested_stop(attempt: Attempt, signals: Signals) -> Verdict | None:
    if not attempt.is_newest():
        return Verdict("interrupted", f"attempt {attempt.number + 1} took the run over")
    if attempt.cancel_path.exists():
        return Verdict("cancelled", cause="cancel")
    if signals.received is not None:
        name = signal.Signals(signals.received).name
        return Verdict("interrupted", f"by {name}", cause="signal", signal=name)
    return None


def _variables(tree: ProcessTree, go: Go) -> dict[str, str]:
    return {
        FIRST_STEP_VARIABLE: str(go.first_step),
        WATCH_VARIABLE: str(tree.folder),
        "RUNYARD_PYTHON": sys.executable,
        "RUNYARD_SUPERVISOR": str(os.getpid()),
    }


class Execution:
    """`log` is that of the node's first rank."""

    def __init__(
        self, attempt: Attempt, start: Start, peers: Peers, secrets: Secrets, signals: Signals, log: JobLog
    ) -> None:
        self._attempt, self._peers, self._secrets, self._signals, self._log = (
            attempt,
            peers,
            secrets,
            signals,
            log,
        )
        self._node = peers.node
        self._start = JobStart(attempt, start, secrets)
        self._job = self._start.job
        self._gpus = list(visible_gpus() or ()) if start.gpus is None else start.gpus
        self._runtime = attempt.request().target.container if self._job.image is not None else None
        log.hide(secrets)
        self._scraper: Scraper | None = None
        self._inbox: Inbox | None = None
        self._pythons: PythonWatch | None = None
        self._stopper: EarlyStopper | None = None
        self._time_limit: float | None = None
        self._outputs: dict[int, RankProcess] = {}  # by descriptor, until each closes
        self._survivors: set[int] = set()  # of SIGKILL, once the log has named them
        self._leftovers: Leftovers | None = None
        self._terminal: Terminal | None = None
        self._oom_kills = oom_kills_so_far()

    def lead(self, *, enforces_time: bool) -> Verdict:
        """On node 0."""
        job, attempt, start = self._job, self._attempt, self._start
        first_step = int(last_values(attempt.run).get("step") or 0) + 1 if start.continues else 1
        self._time_limit = job.resources.time if enforces_time else None
        self._stopper = self._early_stopper()
        holder, port = reserve_port(self._peers.interfaces[0].address, job)
        go = Go(port, first_step)
        with holder, contextlib.ExitStack() as stack:
            stack.callback(start.tidy, self._log)
            start.prepare(self._rendezvous(go), self._log)
            if not job.recipe:
                self._scraper = Scraper(attempt, job.metric_patterns, first_step, flatten(job.config))
                self._inbox = Inbox(attempt, self._job, self._secrets, self._log.say)
            if (stop := requested_stop(attempt, self._signals)) is not None:
                return stop
            start.commit()
            trackers = None
            if job.track:
                from runyard.launch.trackers.process import Trackers

                trackers = stack.enter_context(Trackers(attempt, job, self._log.say))
            self._peers.send(go)
            watchdog = self._run(go, trackers.pid if trackers else None)
            self._peers.await_parting()
            if self._scraper is not None:
                self._scraper.feed(self._log.flush())
                self._scraper.finish(self._log.say)
            if self._stopper is not None:
                self._stopper.verdict()  # later trials are measured against this one's last values too
            verdict = self._verdict(watchdog, go)
            if verdict.status == "done" and (reason := start.stale_read(self._log)):
                verdict = Verdict("failed", reason, 0)
            if trackers is not None:
                trackers.status = verdict.status
            return verdict

    def follow(self, go: Go) -> None:
        """On the other nodes."""
        try:
            self._run(go, None)
        finally:
            self._start.leave()

    def _rendezvous(self, go: Go) -> Rendezvous:
        return Rendezvous(self._node, go.port, self._peers.interfaces, self._peers.timeout)

    def _run(self, go: Go, spared: int | None) -> Watchdog:
        with contextlib.ExitStack() as stack:
            if self._job.image is not None:
                from runyard.launch.job.containers import remove_containers

                stack.callback(remove_containers, self._attempt)
            logs = {
                number: stack.enter_context(
                    contextlib.closing(JobLog(self._attempt.log_of(number), self._secrets))
                )
                for number in self._node.ranks(self._job)[1:]
            }
            if (device := self._attempt.request().terminal) is not None:
                self._terminal = stack.enter_context(contextlib.closing(Terminal(device)))
            stack.callback(self._drain)
            tree = stack.enter_context(contextlib.closing(ProcessTree(spared)))
            if self._inbox is not None:
                stack.callback(self._inbox.finish, tree.folder)
            if self._node.rank == 0:
                self._pythons = PythonWatch(self._attempt, tree.folder, self._start.original_of)
                stack.callback(self._pythons.finish, self._log.say)

            def launch(number: int, command: Command | None = None) -> RankProcess:
                return self._launch(tree, go, number, logs.get(number, self._log), command)

            self._start.admit_tasks(self._rendezvous(go), self._node.rank, _variables(tree, go))
            ranks = list(map(launch, self._node.ranks(self._job)))
            usage = UsageWriter(self._attempt, self._node.rank)
            stack.callback(UsageSampler(tree, usage, self._gpus).close)
            remote = None
            if not ranks:
                number = self._node.rank
                remote = RemoteCommands(self._attempt, number, lambda command: launch(number, command))
            wake, original_of = self._signals.wake, self._start.original_of
            watchdog = Watchdog(self._job, self._rendezvous(go), self._peers, tree, ranks, wake, original_of)
            watchdog.start()
            stack.callback(watchdog.dismiss)
            self._watch(watchdog, tree, list(ranks), remote)
        return watchdog

    def _launch(
        self, tree: ProcessTree, go: Go, number: int, log: JobLog, command: Command | None
    ) -> RankProcess:
        more = _variables(tree, go)
        if number == 0 and self._scraper is not None:
            more["RUNYARD_TAG_RANKS"] = "1"
        argv, cwd, env = self._start.process(self._rendezvous(go), number, more, command)
        pulse = PulseReader(tree.folder, number)
        terminal = self._terminal if number == 0 else None
        try:
            process = tree.start(argv, cwd, env, (terminal.users, terminal.writing) if terminal else None)
            rank = RankProcess(number, process, log, pulse, terminal)
        except OSError as error:
            raise CannotStart(f"could not start {argv[0]}: {error.strerror}") from None
        self._outputs[rank.output] = rank
        return rank

    def _watch(
        self, watchdog: Watchdog, tree: ProcessTree, living: list[RankProcess], remote: RemoteCommands | None
    ) -> None:
        began, has_asked, next_look = time.monotonic(), False, 0.0
        next_files, logged, killed_at = began + _FILE_POLL_SECONDS, self._metric_stamps(), math.inf
        # After a stop, the ranks' children get the same grace as they did.
        while not watchdog.is_over or (watchdog.stop and not watchdog.has_killed and tree.workers()):
            self._copy_output(_TICK_SECONDS)
            now = watchdog.supervisor_seen = time.monotonic()
            ended = [rank for rank in living if rank.process.poll() is not None]
            has_ended_itself = living and ended == living and not self._signals.received
            if not (has_asked or watchdog.stop or has_ended_itself):
                has_asked = self._ask_to_stop(watchdog, now - began)
            left = None
            if has_ended_itself and not watchdog.stop and self._may_have_left_work(ended):
                self._leftovers = self._leftovers or Leftovers(
                    tree, grace_of(self._job) or COMMAND_GRACE_SECONDS, self._runtime
                )
                if (left := self._leftovers.verdict(oom_kills_so_far() - self._oom_kills)) is None:
                    ended = []
                    has_asked = has_asked or self._ask_to_stop(watchdog, now - began)
            for rank in ended:
                living.remove(rank)
                watchdog.report(self._exit_of(rank, left))
            if self._signals.kill_now and watchdog.stop:
                watchdog.kill()
            if watchdog.has_killed:
                killed_at = min(killed_at, now)
            if now - killed_at > self._peers.timeout:
                self._name_survivors(watchdog, living)
            while not watchdog.warnings.empty():
                warning = watchdog.warnings.get()
                for line in (f"warning: {warning.summary}. The job continues.", *warning.evidence):
                    self._log.say(line)
                if self._job.notify:
                    threading.Thread(target=announce_hang, args=(self._attempt.run, warning.summary)).start()
            if remote is not None and not watchdog.stop:
                remote.poll()
            if now >= next_look:
                next_look = now + _LOOK_SECONDS
                revalidate(self._attempt.run.folder, self._attempt.folder)  # for a takeover or a cancel
            if self._inbox is not None:
                self._inbox.poll(tree.folder)
            if now >= next_files:
                tree.reap()
                if self._inbox is not None:
                    self._inbox.poll_files(tree.folder, processes := tree.listed())
                    if self._pythons is not None:
                        self._pythons.look_at(processes)
                if self._scraper is not None:
                    self._scraper.poll_files()
                rest = max(_FILE_POLL_SECONDS, 100 * (time.monotonic() - now))  # a large folder
                next_files = now + min(rest, (self._job.hang_timeout or math.inf) / 4)  # they show progress
            if self._scraper is not None and logged != (logged := self._metric_stamps()):
                watchdog.advanced = now

    def _may_have_left_work(self, last: list[RankProcess]) -> bool:
        """A recipe exits only when its work is done."""
        return self._job.recipe is None and not any(rank.exit_code for rank in last)

    def _metric_stamps(self) -> list[tuple[int, int]]:
        return [file_stamp(self._attempt.path / name) for name in FILES]

    def _name_survivors(self, watchdog: Watchdog, living: list[RankProcess]) -> None:
        """The attempt cannot end before they do, and must not wait in silence."""
        for rank in living:
            if rank.number not in self._survivors:
                self._survivors.add(rank.number)
                why = f" ({watchdog.stop.reason})" if watchdog.stop and watchdog.stop.reason else ""
                self._log.say(
                    f"warning: the job was killed{why}, but rank {rank.number} (process {rank.process.pid} "
                    f"on {self._node.host}) has not ended. A GPU driver, a mount or a debugger may hold it."
                )

    def _copy_output(self, seconds: float) -> None:
        """For that long, or until a signal. A trickle is read once in that time, since each wake-up costs."""
        deadline, moved = time.monotonic() + seconds, None
        while (left := deadline - time.monotonic()) > 0:
            is_trickle = moved is not None and moved < _TRICKLE_BYTES
            ready = select.select(
                [self._signals.wakeup, *(() if is_trickle else self._outputs)], [], [], left
            )[0]
            for descriptor in self._outputs.keys() & ready:
                if (size := self._pump(self._outputs[descriptor])) is None:
                    del self._outputs[descriptor]
                moved = (moved or 0) + (size or 0)
            if self._signals.wakeup in ready:
                self._signals.drain()
                return

    def _ask_to_stop(self, watchdog: Watchdog, elapsed: float) -> bool:
        stop = requested_stop(self._attempt, self._signals)
        if stop is None and self._time_limit is not None and elapsed >= self._time_limit:
            reason = f"it reached its time limit of {format_duration(self._time_limit)}"
            stop = Verdict("failed", reason, cause="time", failure="time")
        if stop is None and self._stopper is not None and (why := self._stopper.verdict()):
            stop = Verdict("stopped", why)
        if stop is not None:
            beat(self._attempt.stopping_path)
            watchdog.report(
                Stop(stop, signal.SIGINT if self._signals.received == signal.SIGINT else signal.SIGTERM)
            )
        return stop is not None

    def _pump(self, rank: RankProcess) -> int | None:
        """How much it had printed; None if nothing was there."""
        logged = rank.pump()
        if logged and rank.number == 0 and self._scraper is not None:
            self._scraper.feed(logged)
        return None if logged is None else len(logged)

    def _drain(self) -> None:
        for rank in self._outputs.values():
            while self._pump(rank) is not None:
                pass

    def _exit_of(self, rank: RankProcess, left: Verdict | None) -> Exit:
        """`left` is the verdict on what the command left running."""
        for _ in range(_LAST_CHUNKS):
            if self._pump(rank) is None:
                break
        code, is_recipe = rank.exit_code or 0, self._job.recipe is not None
        if code:
            verdict = verdict_of_exit(
                code, is_recipe=is_recipe, oom_kills=oom_kills_so_far() - self._oom_kills
            )
            with contextlib.suppress(OSError, records.DamagedRecord):
                said = records.read(self._attempt.failure_of(rank.number), Complaint)
                if said and verdict.status == "failed":
                    verdict = replace(verdict, reason=self._secrets.scrub(said.message), failure=said.failure)
        elif not is_recipe and self._attempt.stopping_path.exists():
            verdict = Verdict("interrupted", "by a signal", 0, may_retry=True, cause="signal")
        elif rank.log.failure:
            verdict = Verdict("failed", rank.log.failure, 0, failure=failure_of(rank.log.failure))
        else:
            verdict = left or Verdict("done", "", 0)
        state = RankState(
            rank=rank.number,
            host=self._node.host,
            state="exited",
            pid=rank.process.pid,
            exit_code=code,
            step=rank.step(),
        )
        return Exit(state, verdict, rank.last_lines())

    def _verdict(self, watchdog: Watchdog, go: Go) -> Verdict:
        if watchdog.judge is None:
            assert watchdog.stop is not None
            return watchdog.stop
        verdict = watchdog.judge.verdict()
        if (node := watchdog.judge.missing_node) is not None:
            heart = self._attempt.node_path(node) / "heartbeat"
            before = last_beat(heart)
            if wait_for(lambda: last_beat(heart) != before, _SIGN_OF_LIFE_SECONDS):
                return replace(Verdict.of(cut_link(self._rendezvous(go), node)), exit_code=verdict.exit_code)
        # A scheduler signals the job and its supervisor at once, and the job may be the quicker.
        ended_itself = verdict.status in ("done", "failed") and verdict.cause in ("", "exit")
        is_finished_recipe = verdict.status == "done" and self._job.recipe is not None
        if self._signals.received and ended_itself and not is_finished_recipe:
            return replace(
                requested_stop(self._attempt, self._signals) or verdict, exit_code=verdict.exit_code
            )
        if verdict.status == "done" and self._log.failure:
            return Verdict("failed", self._log.failure, 0, failure=failure_of(self._log.failure))
        return verdict

    def _early_stopper(self) -> EarlyStopper | None:
        if (trial := self._start.record.trial) is None:
            return None
        sweep = Sweep(self._attempt.run.path.parent, trial.sweep)
        rules = sweep.record_if_whole()
        if rules is None or (rules.early_stop is None and rules.target is None):
            return None
        earlier = {row["step"] for row in counted_rows(self._attempt.run) if rules.metric in row}
        return EarlyStopper(self._attempt, sweep, rules, sorted(earlier) if self._start.continues else [])
