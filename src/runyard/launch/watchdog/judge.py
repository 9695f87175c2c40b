"""Node 0's decisions: which failure came first, whether the job hangs, and when it is over."""

import math
import signal
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from runyard.base.units import format_duration
from runyard.launch.host.exits import Verdict
from runyard.launch.job.variables import duration_of
from runyard.launch.nodes.messages import Exit, Hurry, Inspect, Inspection, Lost, Message, Over, Quiet, Stop
from runyard.launch.nodes.rendezvous import Rendezvous
from runyard.launch.watchdog import blame
from runyard.launch.watchdog.blame import lost_node, unreachable_node
from runyard.spec.job import Job
from runyard.store.records import Incident, RankState

DEFAULT_HANG_SECONDS = 600.0
_ECHO_SECONDS = 10.0  # for the rank whose failure the others felt to finish exiting
_INSPECTION_SECONDS = 45.0
_STALL_SECONDS = 2.0
_LINES_OF_EVIDENCE = 20


@dataclass
class _Inquiry:
    began: float
    links_only: bool
    answers: dict[int, Inspection] = field(default_factory=dict)


class Judge:
    """It does no I/O and reads no clock: it hears messages, and gives orders to every node."""

    def __init__(
        self,
        job: Job,
        rendezvous: Rendezvous,
        now: float,
        order: Callable[[Message], None],
        warn: Callable[[Incident], None],
    ) -> None:
        self.missing_node: int | None = None  # lost, unless its heartbeat shows that only the link is
        self._job, self._rendezvous, self._order, self._warn = job, rendezvous, order, warn
        self._node = rendezvous.node
        self._limit = job.hang_timeout or duration_of(job, "RUNYARD_QUIET") or DEFAULT_HANG_SECONDS
        self._link_seconds = rendezvous.timeout if self._node.count > 1 else math.inf
        self._living = {
            rank: node for node in range(self._node.count) for rank in self._node.ranks(job, node)
        }
        self._is_alone = len(self._living) == 1
        self._exits: list[Exit] = []
        self._lost: set[int] = set()
        self._stop: Verdict | None = None
        self._inquiry: _Inquiry | None = None
        self._advanced = self._excused = self._looked = self._probed = now
        self._warned, self._echo_deadline = -math.inf, math.inf
        self._is_over = False

    def hear(self, node: int, message: Message, now: float) -> None:
        match message:
            case Quiet(seconds):
                self._advanced = max(self._advanced, now - seconds)
            case Stop() if self._stop is None and not self._is_over:  # else the job has ended by itself
                self._stop = message.verdict
                self._order(message)
            case Exit():
                self._note_exit(message, now)
            case Inspection() if self._inquiry is not None:
                self._inquiry.answers[node] = message
            case Lost(is_silent):
                self._note_loss(node, is_silent)

    def tick(self, now: float) -> None:
        if self._stop is None and self._inquiry is not None:
            self._conclude(self._inquiry, now)
        elif self._stop is None:
            self._inquire_if_due(now)
        is_settled = self._stop is not None or self._echo_deadline == math.inf
        if not self._living and is_settled and not self._is_over:
            self._is_over = True
            self._order(Over())

    def verdict(self) -> Verdict:
        """Once it is over."""
        codes = [ended.verdict.exit_code for ended in self._exits]
        # A recipe exits 0 only when it is finished. A command may do so because it was told to stop.
        has_finished = self._job.recipe is not None and set(codes) == {0} and not self._lost
        if self._stop is None or has_finished:
            return next(
                (ended.verdict for ended in self._exits if ended.verdict.status != "done"),
                Verdict("done", "", 0),
            )
        code = self._stop.exit_code or next(filter(None, codes), 0 if codes else None)
        return replace(self._stop, exit_code=code)

    def _end(self, verdict: Verdict) -> None:
        self._stop = verdict
        is_hopeless = self._job.recipe is not None and verdict.status == "failed"  # it cannot save
        self._order(Stop(verdict, signal.SIGKILL if is_hopeless else signal.SIGTERM))

    def _note_exit(self, ended: Exit, now: float) -> None:
        self._living.pop(ended.state.rank, None)
        self._exits.append(ended)
        if ended.verdict.status == "done" or self._is_alone:
            return
        if self._stop is None and blame.is_echo(ended):
            self._echo_deadline = min(self._echo_deadline, now + _ECHO_SECONDS)
            return
        if self._stop is None:
            self._end(self._first_failure(ended))
        self._order(Hurry())

    def _note_loss(self, node: int, is_silent: bool) -> None:
        if self._is_over:
            return
        self._lost.add(node)
        self._living = {rank: home for rank, home in self._living.items() if home != node}
        if self._stop is None or self._stop.cause == "exit":  # a node's ranks may die just before it does
            self.missing_node = node
            self._end(Verdict.of(lost_node(self._rendezvous, node, is_silent)))
        self._order(Hurry())

    def _first_failure(self, ended: Exit) -> Verdict:
        state, verdict = ended.state, ended.verdict
        reason = f"rank {state.rank} on {state.host}: {verdict.reason}"
        if verdict.status != "failed":
            return verdict
        incident = Incident(
            kind="exit",
            summary=reason,
            evidence=ended.last_lines[-_LINES_OF_EVIDENCE:],
            suspects=[state.rank],
            hosts=[state.host],
            ranks=[state],
        )
        return replace(verdict, reason=reason, cause="exit", incident=incident)

    def _inquire_if_due(self, now: float) -> None:
        has_echoed = self._echo_deadline < math.inf and (now >= self._echo_deadline or not self._living)
        # Two looks in each limit, so that a job which has only just left a long phase is not taken for hung.
        is_due = has_echoed or now - max(self._advanced, self._looked) >= self._limit / 2
        # The star of links shows nothing of a cut between two other nodes. Probes thin out as silence lasts.
        doubts_links = now - self._advanced >= max(self._link_seconds, 2 * (self._probed - self._advanced))
        if is_due or doubts_links:
            self._inquiry, self._probed = _Inquiry(now, links_only=not is_due), now
            self._order(Inspect(links_only=not is_due))

    def _conclude(self, inquiry: _Inquiry, now: float) -> None:
        if len(inquiry.answers) < self._node.count and now - inquiry.began < _INSPECTION_SECONDS:
            return
        self._inquiry = None
        has_echoed = self._echo_deadline < math.inf
        awaits_culprit = has_echoed and now < self._echo_deadline and bool(self._living)
        if awaits_culprit or (self._advanced > inquiry.began and not has_echoed):
            return
        for node, answer in sorted(inquiry.answers.items()):
            for other, error in answer.unreachable.items():
                self._end(Verdict.of(unreachable_node(self._rendezvous, node, other, error)))
                return
        if inquiry.links_only:
            return
        seen = {ended.state.rank: ended.state for ended in self._exits}
        seen |= {state.rank: state for answer in inquiry.answers.values() for state in answer.ranks}
        states = [seen[rank] for rank in sorted(seen)]
        if has_echoed:
            self._end(self._behind_the_echoes(states))
        else:
            self._weigh_silence(states, inquiry)

    def _behind_the_echoes(self, states: list[RankState]) -> Verdict:
        """Ranks have failed for want of another, and none for a reason of its own."""
        first = next(ended for ended in self._exits if ended.verdict.status != "done")
        incident = blame.hang(f"rank {first.state.rank} gave up waiting", states)
        if all(state.exit_code for state in states if state.rank in incident.suspects):
            return self._first_failure(first)
        return replace(Verdict.of(incident), exit_code=first.verdict.exit_code)

    def _weigh_silence(self, states: list[RankState], inquiry: _Inquiry) -> None:
        now = self._looked = inquiry.began
        ages = [state.collective_age for state in states if state.collective_age is not None]
        self._advanced = max(self._advanced, now - min(ages, default=math.inf))
        quiet = now - self._advanced
        is_patient = quiet < blame.PATIENCE * self._limit
        if self._is_excused(states, is_patient):
            self._excused = now
        is_hung = now - max(self._advanced, self._excused) >= self._limit
        if is_hung and (self._job.recipe is not None or self._job.hang_timeout is not None):
            self._end(Verdict.of(self._silence(quiet, states, inquiry)))
        elif (is_hung or not is_patient) and self._warned < self._advanced:  # once for each silence
            self._warned = now
            self._warn(self._silence(quiet, states, inquiry))

    def _silence(self, seconds: float, states: list[RankState], inquiry: _Inquiry) -> Incident:
        for node, answer in sorted(inquiry.answers.items()):
            if answer.stalled >= max(self._limit / 2, _STALL_SECONDS):
                return blame.stalled_files(self._node.host_of(node), answer.stalled, states)
        what = "nothing advanced" if self._job.recipe else "it printed and logged nothing"
        return blame.hang(f"{what} for {format_duration(seconds)}", states)

    def _is_excused(self, states: list[RankState], is_patient: bool) -> bool:
        if any(state.state == "frozen" for state in states):
            return False
        if any(blame.works_on(state) and (is_patient or state.state == "busy") for state in states):
            return True
        is_busy = any(blame.is_on_its_own(state) and state.state == "busy" for state in states)
        has_default = self._job.recipe is not None and self._job.hang_timeout is None
        return is_busy and is_patient and has_default  # nobody said how long a step may take
