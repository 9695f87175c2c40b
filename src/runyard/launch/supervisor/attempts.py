"""Takes a run through its attempts on one node, retries included."""

import contextlib
import re
import time
import traceback
from collections.abc import Callable

from msgspec.structs import replace

from runyard.base.console import notice
from runyard.base.errors import RunyardError
from runyard.base.processes import ProcessId, usable_cpus
from runyard.base.units import count
from runyard.launch.host.exits import Verdict, failure_of
from runyard.launch.host.machine import describe_hardware
from runyard.launch.host.process_tree import end_leftovers
from runyard.launch.host.signals import Signals
from runyard.launch.job.process import JobLog
from runyard.launch.job.variables import node_timeout_of
from runyard.launch.nodes.messages import Stop
from runyard.launch.nodes.network import CheckFailed
from runyard.launch.nodes.peers import Peers
from runyard.launch.nodes.rendezvous import Node
from runyard.launch.nodes.shared_folder import heartbeat, last_beat, read_fresh, wait_for
from runyard.launch.notices.announce import announce_end
from runyard.launch.project.products import describe_products
from runyard.launch.supervisor.data_watch import DataWatch
from runyard.launch.supervisor.execution import CannotStart, Execution, requested_stop
from runyard.launch.supervisor.provenance import record_code_in_place
from runyard.spec.secrets import Secrets
from runyard.store import records
from runyard.store.environments import libraries_label
from runyard.store.launchers import HEARTBEAT_SECONDS
from runyard.store.metrics import last_values
from runyard.store.records import Outcome, Request, Start
from runyard.store.run import Attempt

_FOLDER_SECONDS = 10.0  # for a new folder to show on another node
_NODE_BEAT_SECONDS = 1.0  # other nodes judge by it whether this one lives
_TORCH_LABEL = re.compile(r"^\[rank\d+\]: ")


def supervise(
    attempt: Attempt, gpus: list[str] | None, node: Node | None = None, *, enforces_time: bool = True
) -> int:
    """The exit code is 0 unless this node could not see the run's folder, or lost node 0."""
    signals, node = Signals(), node or Node()
    request = wait_for(
        lambda: read_fresh(attempt.path / "request.json", Request), _FOLDER_SECONDS * bool(node.hosts)
    )
    if request is None:
        notice(
            f"error: {node.label(node.rank)} cannot see {attempt.folder}, so it does not share the home. "
            "Set RUNYARD_HOME to a folder that every node mounts at the same path."
        )
        return 1
    supervisor = _Supervisor(request, gpus, node, signals)
    return supervisor.follow(attempt) if node.rank else supervisor.lead(attempt, enforces_time)


class _Supervisor:
    def __init__(self, request: Request, gpus: list[str] | None, node: Node, signals: Signals) -> None:
        self._job, self._node, self._signals = request.job, node, signals
        self._secrets = Secrets.from_environment()
        self._timeout = node_timeout_of(self._job)
        self._beat_seconds = _NODE_BEAT_SECONDS if node.count > 1 else HEARTBEAT_SECONDS
        ranks, cpus = self._job.resources.processes or 1, node.cpus or usable_cpus()
        self._start = Start(
            supervisor=ProcessId.own(),
            time=time.time(),
            threads=request.threads or (max(1, cpus // ranks) if ranks > 1 or node.cpus else None),
            gpus=gpus,
            hardware=describe_hardware(),
            allocation=node.allocation,
        )

    def lead(self, first: Attempt, enforces_time: bool) -> int:
        attempt = first if first.claim_start(self._start) else None
        while attempt is not None:
            with heartbeat(attempt.heartbeat_path, self._beat_seconds):
                outcome, may_retry = self._lead_one(attempt, enforces_time)
            self._start = replace(self._start, time=time.time())
            is_wanted = self._signals.received is None and not attempt.cancel_path.exists()
            # The retry is claimed first, so that nobody who waits for the run takes this outcome for its end.
            retry = None
            if may_retry and is_wanted and attempt.request().retries_left:
                retry = attempt.claim_repeat(is_retry=True, start=self._start)
            attempt.write_outcome(outcome)
            attempt = retry
        announce_end(first.run)
        return 0

    def follow(self, attempt: Attempt) -> int:
        leader = wait_for(lambda: read_fresh(attempt.path / "start.json", Start), self._timeout)
        if leader is None:
            notice(f"error: {self._node.label(0)} did not start {attempt.folder}. Does it share that folder?")
            return 1
        start: Start | None = leader
        while start and start.supervisor == leader.supervisor and start.allocation == self._node.allocation:
            if attempt.outcome() is None:
                (folder := attempt.node_path(self._node.rank)).mkdir(exist_ok=True)
                with heartbeat(folder / "heartbeat", self._beat_seconds):
                    self._follow_one(attempt)
                    if not self._await_outcome(attempt):
                        notice(f"error: {self._node.label(self._node.rank)} lost {self._node.label(0)}.")
                        return 1
            attempt = Attempt(attempt.run, attempt.number + 1)
            start = read_fresh(attempt.path / "start.json", Start)
        return 0

    def _lead_one(self, attempt: Attempt, enforces_time: bool) -> tuple[Outcome, bool]:
        log, peers = JobLog(attempt.log_path, self._secrets), Peers(self._node, self._timeout)
        data = DataWatch(attempt, log.say)

        def execute() -> Verdict:
            if (wanted := self._job.resources.nodes) != self._node.count:
                raise RunyardError(f"it needs {count(wanted, 'node')}, and was given {self._node.count}.")
            try:
                peers.assemble(attempt, self._job, lambda: bool(requested_stop(attempt, self._signals)))
            except RunyardError:
                if stop := requested_stop(attempt, self._signals):
                    return stop
                raise
            _end_earlier_jobs(attempt)
            record_code_in_place(attempt, self._secrets)
            record = attempt.run.record()
            if record.trial is not None and record.trial.values is None:
                from runyard.launch.supervisor.bayes import settle_trial

                settle_trial(attempt, record, self._secrets)
            data.begin()
            execution = Execution(attempt, self._start, peers, self._secrets, self._signals, log)
            return execution.lead(enforces_time=enforces_time)

        with contextlib.closing(log):
            with contextlib.closing(peers):
                verdict = self._guarded(execute, log)
            wrote = data.finish()
            _report(attempt, verdict, log)
        outcome = Outcome(
            status=verdict.status,
            exit_code=verdict.exit_code,
            reason=verdict.reason,
            cause=verdict.cause,
            failure=verdict.failure,
            signal=verdict.signal,
            time=time.time(),
            seconds=time.time() - self._start.time,
            metrics=last_values(attempt.run),
            wrote=wrote,
            needs=data.needs,
            libraries=libraries_label(attempt.run),
            products=describe_products(attempt.run, self._start.time) if verdict.status == "done" else {},
            oom_kills=verdict.oom_kills,
        )
        return outcome, verdict.may_retry

    def _follow_one(self, attempt: Attempt) -> None:
        first_rank = self._node.rank * self._job.resources.local_ranks
        log, peers = JobLog(attempt.log_of(first_rank), self._secrets), Peers(self._node, self._timeout)

        def execute() -> Verdict:
            peers.assemble(attempt, self._job, lambda: bool(read_fresh(attempt.outcome_path, Outcome)))
            if (go := peers.await_go()) is not None:
                _end_earlier_jobs(attempt)
                Execution(attempt, self._start, peers, self._secrets, self._signals, log).follow(go)
            return Verdict("done")

        with contextlib.closing(log), contextlib.closing(peers):
            if (verdict := self._guarded(execute, log)).status != "done":
                log.say(verdict.reason)
                peers.send(
                    Stop(replace(verdict, reason=f"{self._node.label(self._node.rank)}: {verdict.reason}"))
                )

    def _guarded(self, execute: Callable[[], Verdict], log: JobLog) -> Verdict:
        """Whatever happens there is a verdict, and it holds no secret."""
        try:
            verdict = execute()
        except CheckFailed as error:
            verdict = Verdict.of(error.incident)
        except CannotStart as error:
            verdict = Verdict("failed", str(error), error.exit_code, failure="program")
        except (RunyardError, OSError) as error:
            verdict = Verdict("failed", str(error), failure=failure_of(error))
        except Exception as error:
            log.say(traceback.format_exc())
            verdict = Verdict("failed", f"its supervisor failed because of a bug in runyard: {error!r}")
        return replace(verdict, reason=self._secrets.scrub(verdict.reason))

    def _await_outcome(self, attempt: Attempt) -> bool:
        """Whether node 0 came to one. After a signal there is no retry to wait for."""

        def has_ended() -> bool:
            return self._signals.received is not None or read_fresh(attempt.outcome_path, Outcome) is not None

        beat = None
        while beat != (beat := last_beat(attempt.heartbeat_path)):
            if wait_for(has_ended, self._timeout / 2):
                return True
        return False


def _report(attempt: Attempt, verdict: Verdict, log: JobLog) -> None:
    incident = verdict.incident
    has_said_so = attempt.failure_path.exists() and (incident is None or incident.suspects == [0])
    if verdict.status != "done" and not has_said_so:
        log.say(f"{verdict.status}: {verdict.reason}" if verdict.reason else verdict.status)
    if incident is None:
        return
    with contextlib.suppress(OSError):  # the outcome matters more, and may yet fit on a full disk
        records.write(attempt.incident_path, incident)
    if incident.kind != "exit" or incident.suspects != [0]:
        prefix = f"[rank {incident.suspects[0]}] " if incident.kind == "exit" else ""
        for line in filter(
            None, [*(prefix + _TORCH_LABEL.sub("", line) for line in incident.evidence), incident.remedy]
        ):
            log.say(line)


def _end_earlier_jobs(attempt: Attempt) -> None:
    """No run executes twice at once. A recipe's worker that was only frozen stops by itself when it wakes."""
    unfinished = [
        other for other in attempt.run.attempts() if other.number < attempt.number and not other.outcome()
    ]
    if attempt.request().job.recipe is not None:
        unfinished = [
            other for other in unfinished if not ((start := other.start()) and start.supervisor.find())
        ]
    end_leftovers([other.folder for other in unfinished])
