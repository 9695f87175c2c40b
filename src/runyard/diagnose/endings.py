"""Why a run ended as it did, from its records first and its logs second.

An earlier NaN, lack of memory or handled exception is at most a note. A log shows a handled exception just as
it does a fatal one, so a job's Python notes which one ended it. After a bare SIGKILL, memory is only named as
likely.
"""

import os
import re
from pathlib import Path

from runyard.base.units import count, format_duration, format_size
from runyard.diagnose import causes
from runyard.diagnose.causes import Cause
from runyard.diagnose.exceptions import last_words, read_uncaught
from runyard.diagnose.findings import Diagnosis, Finding, finding
from runyard.diagnose.logs import LogScan
from runyard.diagnose.reading import Line, LogReader, quoted
from runyard.diagnose.working_folder import with_working_folder
from runyard.spec.job import Command
from runyard.spec.shell_quoting import find_shell_text
from runyard.store.checkpoints import checkpoints
from runyard.store.metrics import counted_rows
from runyard.store.query.results import broken_losses
from runyard.store.records import Incident, Values
from runyard.store.run import Attempt, Run
from runyard.store.script_checkpoints import can_continue
from runyard.store.shell_places import read_shell_place
from runyard.store.status import attempt_state
from runyard.store.tickets import slot_of

_LAST_LINES = 5
_NEARLY_FULL = 1 << 20  # bytes
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT")
# What ranks and their launcher print when the watchdog stops them. mpirun itself may crash then.
_FROM_BEING_STOPPED = (
    causes.PEER_DIED,
    causes.DAEMON_LOST,
    causes.RANK_EXITED,
    causes.KILLED,
    causes.CRASHED,
)
_WARNING = "runyard: warning: "
_STARTS_OVER = "Without `resume:` in the job, its command starts over."
_STRICT_SHELL = (
    "A shell command stops at any line, pipe stage or $(...) that fails, even in silence, as grep does with "
    "no match. `|| true` allows that."
)
_RANK_PREFIX = re.compile(r"rank \d+ on \S+: ")


def diagnose_run(run: Run) -> Diagnosis:
    """A run that did not succeed has at least one finding."""
    *earlier, attempt = [one for one in run.attempts() if one.number] or [run.latest()]
    ending = _Ending(attempt)
    findings = with_working_folder(attempt, ending.findings())
    notes = [f"Attempt {one.number} {_told(one)}" for one in earlier[-5:]]
    return Diagnosis(f"Run {run.id} {ending.headline()}", findings, [*ending.notes, *notes])


def diagnose_attempt(attempt: Attempt) -> list[Finding]:
    """Also of one that a retry has followed."""
    return _Ending(attempt).findings()


def _told(attempt: Attempt) -> str:
    state = attempt_state(attempt)
    status = "was lost" if state.status in ("lost", "running") else f"ended as {state.status}"
    return _sentence(f"{status}: {state.reason}" if state.reason else status)


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


class _Ending:
    def __init__(self, attempt: Attempt) -> None:
        self.notes: list[str] = []
        self._attempt = attempt
        self._id = attempt.run.id
        self._job = attempt.request().job
        self._state = attempt_state(attempt)
        self._reason = _RANK_PREFIX.sub("", self._state.reason, count=1)
        self._incident = attempt.incident()
        # Of several ranks, only the first to fail has anything to say.
        self._culprit = self._incident.suspects[0] if self._incident and self._incident.suspects else None

    def headline(self) -> str:
        status, seconds = self._state.status, self._state.seconds
        verb = {"failed": "failed", "done": "is done", "queued": "is queued", "running": "is running"}
        after = f" after {format_duration(seconds)}" if seconds else ""
        return f"{verb.get(status, f'was {status}')}{after}."

    def findings(self) -> list[Finding]:
        match self._state.status:
            case "queued":
                self.notes += [_sentence(f"It waits: {self._reason}")] if self._reason else []
                return []
            case "done":
                return self._divergence()
            case "running":
                return self._in_logs() or self._divergence()
            case "cancelled":
                cancelled = self._plain("It was cancelled", f"If that was not intended: {self._resuming()}")
                return [cancelled, *self._besides()]
            case "stopped":
                remedy = f"None is needed. To finish it anyway: runyard resume {self._id}"
                return [self._plain(f"Its sweep stopped it: {self._reason}", remedy)]
            case "lost":
                return self._loss()
        if self._incident is not None and self._incident.kind != "exit":
            return self._watchdogs(self._incident)
        if self._state.status == "interrupted":
            return self._interruption()
        findings = self._failure()
        if self._incident is not None:
            first = findings[0]
            ranks = [rank.describe() for rank in self._incident.ranks[:16]]
            evidence = [self._incident.summary, *first.evidence.split("\n"), *ranks]
            cause = re.sub(r"(?:: first)? on rank \d+", "", first.cause, count=1)
            findings[0] = finding(f"Rank {self._culprit} failed first. {cause}", evidence, first.remedy)
        return findings

    def _watchdogs(self, incident: Incident) -> list[Finding]:
        ranks = sorted(incident.ranks, key=lambda rank: rank.rank not in incident.suspects)
        evidence = [*incident.evidence, *(rank.describe() for rank in ranks[:16])]
        if stuck := next((rank for rank in ranks if rank.rank in incident.suspects and rank.stack), None):
            frames = " <- ".join(str(frame) for frame in stuck.stack[:6])
            evidence.append(f"stack of rank {stuck.rank}: {frames}")
        summary = incident.summary[:1].upper() + incident.summary[1:]
        cause = f"A hang. {summary}" if incident.kind == "hang" else summary
        own = finding(cause, evidence or [self._record()], incident.remedy or self._resuming())
        said = self._in_logs(*_FROM_BEING_STOPPED) if incident.kind == "hang" else []
        if not incident.suspects:  # a library may have said what they were all waiting for
            return [*said, own]
        self.notes += [f"The log also shows: {one.cause}. {one.remedy}" for one in said]
        return [own]

    def _interruption(self) -> list[Finding]:
        colon = "" if self._state.signal or self._state.cause == "unstarted" else ":"
        cause = _sentence(f"It was interrupted{colon} {self._reason}")
        senders = {
            "SIGINT": " That is what Ctrl-C sends.",
            "SIGHUP": " That is sent when a terminal closes; with --detach a run outlives its terminal.",
            "SIGTERM": " That is what `kill`, a shutdown and a scheduler's preemption send.",
        }
        cause += senders.get(self._state.signal, "")
        return [self._plain(cause, self._resuming()), *self._besides()]

    def _loss(self) -> list[Finding]:
        found = self._in_logs()
        if _free_bytes(self._attempt.path) < _NEARLY_FULL:
            return [self._full_disk(), *found]
        if any(one.cause.startswith(causes.HOST_MEMORY.text) for one in found):
            return found
        if self._attempt.start() is None:
            remedy = f"Start it again: runyard resume {self._id}"
        else:
            remedy = (
                "Its host went down or was cut off, or runyard's own process was killed, as by the "
                f"out-of-memory killer; `dmesg` there tells which. {self._resuming()}"
            )
        return [self._plain(f"It was lost: {self._reason}", remedy), *found]

    def _failure(self) -> list[Finding]:
        reason, failure, outcome = self._reason, self._state.failure, self._state.outcome
        if failure == "time":
            more = f"runyard resume {self._id} resources.time=MORE"
            remedy = f"Give it longer: {more}" + ("" if self._continues else f". {_STARTS_OVER}")
            found = self._besides(causes.TIME_LIMIT)
            return [self._plain(f"{causes.TIME_LIMIT.text}: {reason}", remedy), *found]
        if failure == "silence":  # a hang whose incident is missing
            remedy = "If it was only quiet, raise hang_timeout. Otherwise look at what follows its last line."
            return [self._plain(f"A hang: {reason}", remedy), *self._in_logs()]
        if failure == "disk" or self._state.signal == "SIGXFSZ":
            return [self._full_disk()]
        if failure == "memory":
            return [self._plain(causes.HOST_MEMORY.text, reason.partition(". ")[2] or self._less_memory())]
        if failure == "diverged":
            what, _, remedy = reason.partition(". ")
            return [self._plain(what[0].upper() + what[1:], remedy)]
        if outcome is not None and outcome.needed is not None:
            remedy = f"See `runyard why {outcome.needed}`. When that run is done: runyard resume {self._id}"
            return [self._plain(f"It never started: {reason}", remedy)]
        if self._state.cause == "unsubmitted":
            remedy = f"Correct what the cluster objects to, and then: runyard resume {self._id}"
            return [self._plain(f"It was {reason}", remedy)]
        if self._state.cause == "node":
            cause = f"{causes.NODE_LOST.text}: {reason}"
            return [self._plain(cause, f"{self._resuming()} If one node keeps failing, exclude it.")]
        if failure == "program":
            remedy = "Check the program's name, that it is executable, and that the job's PATH holds it."
            return [self._plain(f"It {reason}", remedy)]
        if failure == "signal":
            return self._signalled(self._state.signal)
        if failure == "code":
            found = self._in_logs()
            if not any(one.cause.startswith(causes.NAN.text) for one in found):
                self.notes += [_sentence(f"Its {one.evidence.splitlines()[0]}") for one in self._divergence()]
            if found and (place := self._shell_place()):
                self.notes.append(f"The shell stopped {place}")
            return found or [self._exit(self._state.exit_code)]
        if failure == "leftover":
            what, _, remedy = reason.rpartition(". ")
            return [self._plain(what[0].upper() + what[1:], remedy)]
        # Anything else is a message of runyard's own, which names the cause and mostly the remedy.
        what, _, advice = reason.partition(". ")
        remedy = advice or f"Correct that, and then: runyard resume {self._id} (or fork, to change settings)"
        return [self._plain(what[:1].upper() + what[1:] or "It failed", remedy), *self._in_logs()]

    def _signalled(self, name: str) -> list[Finding]:
        found = self._besides()
        signalled = [one for one in found if one.cause.startswith((causes.KILLED.text, causes.CRASHED.text))]
        if any("noticed that process rank" in one.evidence for one in signalled):
            return found  # mpirun only passed on the signal of a rank, which may be on another host
        found = [one for one in found if one not in signalled]
        if name == "SIGKILL":
            if kills := self._state.outcome and self._state.outcome.oom_kills:
                said = f"the kernel made {count(kills, 'out-of-memory kill')} in its control group meanwhile"
                own = self._plain("Out of memory: it was killed by SIGKILL", self._less_memory(), said)
            else:
                remedy = f"`dmesg` on its host shows whether memory ran out. If so: {self._less_memory()}"
                own = self._plain("It was killed by SIGKILL, which often means out of memory", remedy)
        elif name in _CRASHES:
            own = self._plain(f"It crashed in native code, with {name}", causes.CRASHED.remedy)
        else:
            own = self._plain(f"It was killed by {name}", f"Find out what sent it. {self._resuming()}")
        return [*found, own] if name == "SIGABRT" else [own, *found]  # a library says why before it aborts

    def _exit(self, code: int | None) -> Finding:
        if _free_bytes(self._attempt.path) < _NEARLY_FULL:  # its own message may not have fitted
            return self._full_disk()
        meaning, remedy = {
            126: (", a shell's code for a program that cannot be executed", "Make it executable (chmod +x)."),
            127: (", a shell's code for a command that is not found", "Check its name, and the job's PATH."),
        }.get(code or 0, ("", f"Start from what it printed last: runyard logs {self._id}"))
        place = self._shell_place()
        if not meaning and (place or _may_stop_in_silence(self._job.command)):
            remedy = f"{_STRICT_SHELL} {remedy}"
        log = self._attempt.log_of(self._culprit or 0)
        tail = self._reader(log).last_lines() if log.exists() else []
        last_bar = max((line.number for line in tail if line.shows_progress), default=0)
        said = last_words(line for line in tail if line.number >= last_bar)[-1:]
        words = "".join(f". Its last words were: {quoted(line.text)}" for line in said)
        return self._plain(f"It ended with exit code {code}{meaning}{place and f', {place}'}{words}", remedy)

    def _shell_place(self) -> str:
        if (place := read_shell_place(self._attempt, self._culprit)) is None:
            return ""
        return f"in the stage `{quoted(place.stage)}` " * bool(place.stage) + f"at {quoted(place.command)}"

    def _full_disk(self) -> Finding:
        room = f"{format_size(_free_bytes(self._attempt.path))} are free now under {self._attempt.run.path}"
        remedy = (
            "Free space (`runyard gc` removes old checkpoints and caches) or raise the limit (`quota`, "
            f"`ulimit -f`). {self._resuming()}"
        )
        return self._plain(causes.DISK_FULL.text, remedy, room)

    def _divergence(self) -> list[Finding]:
        """A command can exit 0 with a loss that is NaN, which the metrics hold as null."""
        since: dict[str, int] = {}
        last: Values = {}
        outcome = self._state.outcome
        if outcome is not None and outcome.metrics is not None and None not in outcome.metrics.values():
            return []
        for row in counted_rows(self._attempt.run):
            last |= row
            for name, value in row.items():
                if value is not None:
                    since.pop(name, None)
                else:
                    since.setdefault(name, row["step"])
        evidence = [f"{name} is NaN or infinite from step {since[name]} on" for name in broken_losses(last)]
        return [causes.NAN.found(evidence)] if evidence else []

    def _in_logs(self, *expected: Cause) -> list[Finding]:
        logs = self._attempt.rank_logs()
        if self._culprit in logs and self._incident is not None and self._incident.kind == "exit":
            logs = {self._culprit: logs[self._culprit]}
        paths = [*logs.values(), *self._launchers_logs()]
        scan = LogScan(
            map(self._reader, paths), read_uncaught(self._attempt.path) if self._state.outcome else None
        )
        findings, notes = scan.weigh(expected)
        # Such as the watchdog's, about a quiet command that has no hang_timeout.
        warnings = [line for tail in scan.tails.values() for line in tail if _WARNING in line.text]
        self.notes += [*notes, *map(str, warnings[-_LAST_LINES:])]
        return findings

    def _besides(self, *known: Cause) -> list[Finding]:
        """What else the logs show, of a job that was ended from outside. Its ranks lose each other then."""
        texts = tuple(cause.text for cause in (causes.PEER_DIED, *known))
        return [one for one in self._in_logs(causes.DAEMON_LOST) if not one.cause.startswith(texts)]

    def _plain(self, cause: str, remedy: str, *more: str) -> Finding:
        return finding(cause, [self._record(), *more, *self._last_lines()], remedy)

    def _record(self) -> str:
        state, start = self._state, self._attempt.start()
        where = f" on {start.supervisor.host}" if start and state.exit_code is not None else ""
        code = "" if state.exit_code is None else f" with exit code {state.exit_code}"
        reason = f": {state.reason.partition('. ')[0]}" if state.reason else ""
        return f"attempt {self._attempt.number}{where} is recorded as {state.status}{code}{reason}"

    def _last_lines(self) -> list[Line]:
        lines: list[Line] = []
        for path in (self._attempt.log_of(self._culprit or 0), *self._launchers_logs()):
            if path.exists():
                tail = self._reader(path).last_lines()
                lines += [line for line in tail if not line.text.startswith("runyard: ")][-_LAST_LINES:]
        return lines

    def _launchers_logs(self) -> list[Path]:
        """What the supervisors printed of their own faults, and what Slurm did."""
        paths = sorted(self._attempt.path.glob("supervisor*.txt"))
        slot = slot_of(self._attempt)
        return paths + ([slot.output_path] if slot and slot.output_path.exists() else [])

    def _reader(self, path: Path) -> LogReader:
        return LogReader(path, os.path.relpath(path, self._attempt.run.path), may_be_binary=True)

    @property
    def _continues(self) -> bool:
        return can_continue(self._attempt.run, self._job)

    def _resuming(self) -> str:
        command = f"`runyard resume {self._id}`"
        if not self._continues:
            return f"{command} runs it again. {_STARTS_OVER}"
        saved = checkpoints(self._attempt.run) if self._job.recipe else []
        return f"{command} continues it{f' from step {saved[-1].step}' if saved else ''}."

    def _less_memory(self) -> str:
        if self._job.recipe is None:
            return f"{causes.HOST_MEMORY.remedy} A cluster grants what resources.memory asks for."
        return (
            f"Lower the micro-batch, which changes no result (runyard resume {self._id} "
            "train.micro_batch_size=1), or raise resources.memory."
        )


def _may_stop_in_silence(command: Command | None) -> bool:
    """Whether it is shell text with a part whose failure a plain shell would pass over."""
    if isinstance(command, list):
        command = command[found[1]] if (found := find_shell_text(command)) else None
    return re.search(r"[|;`]|[$<]\(|(?<!\\)\n", (command or "").strip()) is not None


def _free_bytes(path: Path) -> int:
    status = os.statvfs(path)
    return status.f_bavail * status.f_frsize
