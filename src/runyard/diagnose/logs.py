"""Weighs what a job's logs show: the first failure, not its echoes, nor what the job got past."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runyard.diagnose import causes, nccl_setup, symptoms, tracebacks
from runyard.diagnose.causes import Cause
from runyard.diagnose.findings import Diagnosis, Finding, finding, listing, ranks_named
from runyard.diagnose.nccl_setup import NcclSetup
from runyard.diagnose.reading import Line, LogReader, Place, quoted
from runyard.diagnose.symptoms import Symptom, symptom_in
from runyard.diagnose.tracebacks import Traceback, rank_of, read_traceback

_WORDS = {*symptoms.WORDS, *nccl_setup.WORDS, tracebacks.HEADER, " nranks ", "(local_rank: "}
_TRAINING = re.compile(
    r"(?i)(?:\b|_)(?:loss|epoch|step|iter(?:ation)?)['\"]?\s*[=:#\[]?\s*\d|\d(?:it/s|s/it)"
)
_RELAYED = re.compile(
    r"ChildFailedError|SignalException|ProcessRaisedException|KeyboardInterrupt|Horovod det"
)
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

    def __init__(self, readers: Iterable[LogReader]) -> None:
        self.setup = NcclSetup()
        self.tails: dict[str, list[Line]] = {}
        self._seen: dict[Symptom, _Sightings] = {}  # in order of appearance
        self._tracebacks: dict[tuple[str, int | None], Traceback] = {}  # each process's last
        self._waiting: set[int] = set()
        self._missing: set[int] = set()
        self._world = 0
        for reader in readers:
            for place in reader.search(_WORDS):
                self._read(place)
            self.tails[reader.name] = reader.tail

    def weigh(self) -> tuple[list[Finding], list[str]]:
        """The faults, and notes on the rest."""
        notes = self.setup.describe()
        standing: dict[Cause, list[Line]] = {}
        for symptom, seen in self._seen.items():
            if self._got_past(symptom, seen.last):
                notes.append(f"The job got past this: {seen.lines[0]}")
            else:
                standing.setdefault(symptom.cause, []).extend(seen.lines)
        exceptions = list(self._tracebacks.values())
        if not any(cause.may_echo for cause in standing):
            handled = [one for one in exceptions if self._training_after(one.lines[-1]) >= _RECOVERED]
            notes += [f"The job got past this: {one.lines[-1]}" for one in handled[:_KEPT]]
            exceptions = [one for one in exceptions if one not in handled]
        findings = [_exception(exceptions)] if exceptions else []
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
            traceback = read_traceback(place)
            if traceback and not (_RELAYED.search(traceback.error) or symptom_in(traceback.error)):
                self._keep(traceback)
        elif (symptom := symptom_in(line.text)) is not None:
            seen = self._seen.setdefault(symptom, _Sightings(line))
            seen.last, seen.count = line, seen.count + 1
            more = self._note_ranks(place) if symptom.cause is causes.UNEVEN else []
            if seen.count <= _KEPT:
                more += [after for after in place.following(symptom.more) if after.text.strip()]
                seen.lines += [line, *more]

    def _keep(self, traceback: Traceback) -> None:
        if len(self._tracebacks) < _MOST_RANKS:
            self._tracebacks[traceback.lines[-1].file, traceback.rank] = traceback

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
        return sum(_TRAINING.search(other.text) is not None for other in later)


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


def _exception(tracebacks: list[Traceback]) -> Finding:
    first = tracebacks[0]
    where = "" if first.rank is None else f" on rank {first.rank}"
    if module := re.match(r"ModuleNotFoundError: No module named '([\w.]+)'", first.error):
        remedy = f"Install what provides {module[1]} for the Python that runs the job, or correct the import."
    else:
        remedy = f"Correct the code or its input at {quoted(first.place)}."
    return finding(f"An exception{where}: {quoted(first.error)}", first.lines, remedy)
