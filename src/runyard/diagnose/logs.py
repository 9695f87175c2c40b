"""Weighs what a job's logs show: the first failure, not its echoes, nor what the job got past.

Timeouts and closed connections become notes when the log holds another failure. So does a warning of NCCL's
set-up once the set-up has finished, and a stall, an exception or a lack of memory that lines of training
follow. A log that stops proves nothing, since output may be cut or buffered: a firewall, a wrong RDMA adapter
or PCI ACS that shows only as silence is no finding. Different subnets may be routed, so they are a note until
a connection fails.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runyard.diagnose import causes, nccl_setup, symptoms, tracebacks
from runyard.diagnose.causes import Cause
from runyard.diagnose.exceptions import Chain, Uncaught, last_words
from runyard.diagnose.findings import Diagnosis, Finding, finding, listing, ranks_named
from runyard.diagnose.nccl_setup import NcclSetup
from runyard.diagnose.reading import Line, LogReader, Place, quoted
from runyard.diagnose.symptoms import Symptom, symptom_in
from runyard.diagnose.tracebacks import SYNTAX_ERRORS, Traceback, rank_of, read_syntax_error, read_traceback

_WORDS = {*symptoms.WORDS, *nccl_setup.WORDS, tracebacks.HEADER, *SYNTAX_ERRORS, " nranks ", "(local_rank: "}
_TRAINING = re.compile(
    r"(?i)(?:\b|_)(?:loss|epoch|step|iter(?:ation)?)['\"]?\s*[=:#\[]?\s*\d|\d(?:it/s|s/it)"
)
# A job can print these and go on, or end for another reason.
_SURVIVABLE = (causes.GPU_MEMORY, causes.HOST_MEMORY, causes.DISK_FULL, causes.NAN)
# How mpirun names the rank that ended the job, and how that is put.
_MPIRUNS_REPORTS = {
    r"noticed that process rank (\d+) with PID \d+ on node (\S+) exited": "rank {} on {}",
    r"Process name: \[\[\d+,\d+\],(\d+)\]\s.*Exit code: +(\d+)": "rank {}, with exit code {}",
    r"MPI_ABORT was invoked on rank (\d+) ": "rank {}, which called MPI_Abort",
}
_KEPT = 3  # messages as evidence of each symptom
_RECOVERED = 3  # lines of training after an exception
_MOST_RANKS = 100_000


@dataclass
class _Sightings:
    last: Line
    lines: list[Line] = field(default_factory=list)
    count: int = 0


class LogScan:
    """One pass over the logs of one job."""

    def __init__(self, readers: Iterable[LogReader], uncaught: list[Uncaught] | None = None) -> None:
        """`uncaught` is given for a run that has ended, whose exit code shows that something ended it."""
        self._uncaught = uncaught
        self.setup = NcclSetup()
        self.tails: dict[str, list[Line]] = {}
        self._seen: dict[Symptom, _Sightings] = {}  # in order of appearance
        self._chains: dict[tuple[str, int | None], Chain] = {}  # each process's last
        self._waiting: set[int] = set()
        self._missing: set[int] = set()
        self._world = 0
        for reader in readers:
            for place in reader.search(_WORDS):
                self._read(place)
            self.tails[reader.name] = reader.tail

    def weigh(self, expected: Collection[Cause] = ()) -> tuple[list[Finding], list[str]]:
        """The faults, and notes on the rest. What is `expected` is neither, and explains no other fault."""
        self._seen = {symptom: seen for symptom, seen in self._seen.items() if symptom.cause not in expected}
        notes = self.setup.describe()
        standing: dict[Cause, list[Line]] = {}
        has_exited = self.ends_in_training and any(
            _mpiruns_culprit(seen.lines) for seen in self._seen.values()
        )
        for symptom, seen in self._seen.items():
            if self._got_past(symptom, seen.last):
                notes.append(f"The job got past this: {seen.lines[0]}")
            elif symptom.follows_an_exit and has_exited:
                notes.append(f"Probably a consequence: {seen.lines[0]}")
            elif self._is_earlier(symptom, seen.last):
                notes.append(f"Earlier in the log: {seen.lines[0]}")
            else:
                standing.setdefault(symptom.cause, []).extend(seen.lines)
        findings = self._exceptions(notes, has_echoes=any(cause.may_echo for cause in standing))
        if causes.NO_TRANSPORT in standing:
            findings = [one for one in findings if "MPI_ERR_" not in one.cause]
        findings += self._setup_faults(standing, notes)
        if causes.HOST_MEMORY in standing:
            standing[causes.HOST_MEMORY] += standing.pop(causes.KILLED, [])
        findings += [self._found(cause, lines) for cause, lines in standing.items() if not cause.may_echo]
        echoes = sorted(
            (cause for cause in standing if cause.may_echo), key=lambda c: c is causes.RANK_EXITED
        )
        if echoes and not findings:
            first = echoes.pop(0)
            findings.append(self._found(first, standing[first] + standing.get(causes.RANK_EXITED, [])))
        notes += [
            f"Probably a consequence: {standing[cause][0]}"
            for cause in echoes
            if cause is not causes.RANK_EXITED
        ]
        return findings, notes

    def _exceptions(self, notes: list[str], *, has_echoes: bool) -> list[Finding]:
        """The first process's, of those that an exception ended."""
        uncaught = self._uncaught or []
        for chain in self._chains.values():
            if not chain.own or symptom_in(chain.own[-1].error):
                continue
            tail, error = self.tails[chain.end.file], chain.own[-1].lines[-1]
            is_one_of_several = has_echoes or len(self._chains) > 1 or chain.own[-1].rank is not None
            later = chain.followed_by(tail, uncaught)
            if not has_echoes and later and self._training_after(chain.end) >= _RECOVERED:
                notes.append(f"The job got past this: {error}")
            elif not later or is_one_of_several:
                return [chain.found(tail, uncaught)]
            elif self._uncaught is None or chain.noted(uncaught):
                found = chain.found(tail, uncaught)
                cause = f"Its last words were: {quoted(later[-1].text).rstrip('.')}. Before them came"
                remedy = f"Start from its last words. If they follow from the exception: {found.remedy}"
                return [Finding(f"{cause} a{found.cause[1:]}", found.evidence, remedy)]
            else:
                notes.append(f"Earlier in the log, and perhaps handled: {error}")
        return []

    def _is_earlier(self, symptom: Symptom, line: Line) -> bool:
        """Whether the job may have outlived it, and ended for another reason."""
        if symptom.cause in _SURVIVABLE:
            return not self._is_last_error(symptom, line)
        has_launchers_report = not all(one.is_everyday or one.cause in _SURVIVABLE for one in self._seen)
        if has_launchers_report or self._uncaught is None:
            return False
        return bool(last_words(other for other in self.tails[line.file] if other.number > line.number))

    def _is_last_error(self, symptom: Symptom, line: Line) -> bool:
        """Whether the line is part of the log's last exception, or else what the job printed last."""
        chains = [chain for (file, _), chain in self._chains.items() if file == line.file]
        if any(line.number == link.lines[-1].number for chain in chains for link in chain.links):
            chains = [chain for chain in chains if chain.end.number >= line.number]
            return self._uncaught is None or not all(
                chain.followed_by(self.tails[line.file], self._uncaught) and not chain.noted(self._uncaught)
                for chain in chains
            )
        if any(chain.own and chain.own[-1].lines[-1].number > line.number for chain in chains):
            return False
        later = last_words(other for other in self.tails[line.file] if other.number > line.number)
        is_reported = any(other.cause.may_echo or other.cause is causes.KILLED for other in self._seen)
        is_the_systems = not symptom.passes_after or is_reported
        return not later or is_the_systems or (self._uncaught is None and symptom.cause is not causes.NAN)

    @property
    def ends_in_training(self) -> bool:
        return any(_TRAINING.search(line.text) for tail in self.tails.values() for line in tail)

    def _read(self, place: Place) -> None:
        line = place.line
        self.setup.read(line)
        if size := re.search(r" nranks (\d{1,5}) ", line.text):
            self._world = max(self._world, int(size[1]))
        elif listed := re.search(r"rank +: (\d{1,5}) \(local_rank", line.text):  # in torchrun's report
            self._world = max(self._world, int(listed[1]) + 1)
        if "exitcode  :" in line.text and "Root Cause" not in place.previous(5):
            return  # torchrun itself kills the other ranks
        if tracebacks.HEADER in line.text:
            self._keep(read_traceback(place))
        elif any(name in line.text for name in SYNTAX_ERRORS):
            ends = ((chain.end.file, chain.end.number) for chain in self._chains.values())
            if (line.file, line.number) not in ends:
                self._keep(read_syntax_error(place))
        elif (symptom := symptom_in(line.text)) is not None:
            seen = self._seen.setdefault(symptom, _Sightings(line))
            seen.last, seen.count = line, seen.count + 1
            more = self._note_ranks(place) if symptom.cause is causes.UNEVEN else []
            if seen.count <= _KEPT:
                more += [after for after in place.following(symptom.more) if after.text.strip()]
                seen.lines += [line, *more]

    def _keep(self, traceback: Traceback | None) -> None:
        if traceback is None or len(self._chains) >= _MOST_RANKS:
            return
        # Ranks whose lines have no prefix look like one process, and one's lost peer must not hide its error.
        if (symptom := symptom_in(traceback.error)) is None or symptom.cause in _SURVIVABLE:
            process = (traceback.lines[-1].file, traceback.rank)
            self._chains[process] = Chain.after(self._chains.get(process), traceback, self._uncaught or [])

    def _note_ranks(self, place: Place) -> list[Line]:
        """Who waits and who is waited for. Returns the further lines that say so."""
        text = place.line.text
        if named := re.search(r"(?:missing ranks:|Ranks?) ([\d, ]+)(?:\]$| failed to pass)", text.rstrip()):
            self._missing.update(int(rank) for rank in re.findall(r"\d{1,9}", named[1]))
        elif "Missing ranks:" in text:
            listed = []
            for line in place.following(200):
                if not (entry := re.search(r"(\d{1,9})!?: \[[^\]]*\]\s*$", line.text)):
                    break
                self._missing.add(int(entry[1]))
                listed.append(line)
            return listed[:_KEPT]
        elif "subset of ranks" not in text and (rank := rank_of(text)) is not None:
            self._waiting.add(rank)
        return []

    def _found(self, cause: Cause, lines: list[Line]) -> Finding:
        detail = ""
        if cause is causes.UNEVEN:
            silent = set(range(self._world or max(self._waiting, default=0))) - self._waiting
            if self._missing:
                detail = f"They waited for {ranks_named(self._missing)}"
            elif self._waiting and silent:
                detail = f"Suspect {ranks_named(silent)}: only {ranks_named(self._waiting)} timed out"
            elif self._waiting:
                detail = f"The timeout came on {ranks_named(self._waiting)}"
        elif cause in (causes.KILLED, causes.CRASHED, causes.RANK_EXITED) and _mpiruns_culprit(lines):
            detail = _mpiruns_culprit(lines)
        elif not cause.may_echo and (rank := rank_of(lines[0].text)) is not None:
            detail = f"first on rank {rank}"
        return cause.found(lines[:12], detail)

    def _setup_faults(self, standing: dict[Cause, list[Line]], notes: list[str]) -> Iterator[Finding]:
        """Takes the symptoms that these faults explain out of `standing`."""
        refused = standing.get(causes.FIREWALL, [])
        addresses, differences = list(self.setup.wrong_addresses()), list(self.setup.differences())
        if apart := self.setup.far_apart():
            shown = listing(interface.address for interface in apart)
            if refused and not addresses:
                yield causes.LOOPBACK.found([one.line for one in apart[:4]], f"perhaps {shown}")
                yield causes.FIREWALL.found(standing.pop(causes.FIREWALL)[:_KEPT])  # as likely
            elif not self.setup.is_complete:
                notes.append(f"{shown} look like different networks, which is fine if they are routed.")
        if (self.setup.is_complete or self.ends_in_training) and not refused:
            notes += [f"It did no visible harm, but: {one.cause}." for one in differences]
            return
        if causes.VERSIONS in standing:
            differences = [one for one in differences if not one.cause.startswith(causes.VERSIONS.text)]
        if addresses and refused:
            del standing[causes.FIREWALL]
        for fault in addresses:
            yield finding(fault.cause, [fault.evidence, *refused[:_KEPT]], fault.remedy)
        yield from differences

    def _got_past(self, symptom: Symptom, last: Line) -> bool:
        if symptom.only_in_setup and self.setup.is_complete:
            return True
        if symptom.cause is causes.OPENIB and symptom.only_in_setup and self.setup.hosts:
            return True  # NCCL starts only after MPI has
        return 0 < symptom.passes_after <= self._training_after(last)

    def _training_after(self, line: Line) -> int:
        later = (other for other in self.tails[line.file] if other.number > line.number)
        own = (other for other in later if rank_of(other.text) in (None, rank_of(line.text) or 0))
        return sum(_RECOVERED if other.has_advanced else bool(_TRAINING.search(other.text)) for other in own)


def _mpiruns_culprit(lines: list[Line]) -> str:
    text = "\n".join(line.text for line in lines)
    for pattern, wording in _MPIRUNS_REPORTS.items():
        if found := re.search(pattern, text):
            return wording.format(*found.groups())
    return ""


def diagnose_logs(paths: Sequence[Path]) -> Diagnosis:
    """The logs of one job, such as one from each host."""
    scan = LogScan(LogReader(path, "stdin" if str(path) == "-" else str(path)) for path in paths)
    findings, notes = scan.weigh()
    if findings:
        return Diagnosis(f"The log shows {len(findings)} fault{'s' * (len(findings) > 1)}.", findings, notes)
    if not any(scan.tails.values()):
        hint = "A silent launch may wait at an SSH prompt, or buffer its output (try PYTHONUNBUFFERED=1)."
        return Diagnosis("No fault is visible; the log is empty.", [], [hint])
    if scan.ends_in_training:
        return Diagnosis("No fault is visible.", [], notes)
    is_early = bool(scan.setup.hosts) and not scan.setup.is_complete
    notes.append(f"A log that stops proves nothing: it may be cut or buffered. {_next_test(scan.setup)}")
    return Diagnosis(f"No fault is visible{'; the log ends early' * is_early}.", [], notes)


def _next_test(setup: NcclSetup) -> str:
    if not setup.hosts:
        return "If a job on several GPUs did hang, run it again with NCCL_DEBUG=INFO."
    if setup.is_complete:
        pci = " On one host, NCCL_P2P_DISABLE=1 tests for PCI ACS or the IOMMU." * (len(setup.hosts) == 1)
        return (
            f"If the job did hang here, compare the ranks' stacks (py-spy dump) for uneven collectives.{pci}"
        )
    if any(host.transport.startswith("IB") for host in setup.hosts.values()):
        return "If the job did hang here, NCCL_IB_DISABLE=1 tests whether InfiniBand is the reason."
    return "If the job did hang here, check that the hosts can reach each other's ephemeral TCP ports."
