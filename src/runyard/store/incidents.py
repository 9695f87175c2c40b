"""`incident.json`: what the watchdog, or the check between nodes, found to be wrong with an attempt."""

from typing import Literal

from runyard.store.records import IncidentKind, Record

ProcessState = Literal["busy", "idle", "frozen", "blocked on I/O", "exited"]
_LIBRARIES = ("/site-packages/", "/dist-packages/", "/lib/python3", "<frozen ")


class Frame(Record):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class RankState(Record, kw_only=True):
    rank: int
    host: str
    state: ProcessState
    pid: int | None = None
    exit_code: int | None = None
    step: int | None = None
    phase: str = ""
    collective: str = ""  # the one that it waits in
    precedents: int = 0  # how often it has lately made that same call before
    collective_age: float | None = None  # seconds since it last began any collective
    stack: list[Frame] = []  # of the main thread, innermost first

    @property
    def place(self) -> Frame | None:
        """The innermost line of the job's own code."""
        own = (
            frame
            for frame in self.stack
            if "/runyard/" in frame.file or not any(part in frame.file for part in _LIBRARIES)
        )
        return next(own, self.stack[0] if self.stack else None)

    def describe(self) -> str:
        facts = [f"step {self.step}" if self.step is not None else "step unknown"]
        if self.phase not in ("", "step"):
            facts.append(f"phase {self.phase}")
        if self.state == "exited":
            facts.append(f"exited with code {self.exit_code}")
        elif self.collective and self.state != "frozen":
            facts.append(f"waits in {self.collective}")
        else:
            facts.append(self.state)
        if self.place is not None:
            facts.append(f"at {self.place}")
        return f"rank {self.rank} on {self.host}: {', '.join(facts)}"


class Incident(Record, kw_only=True):
    kind: IncidentKind
    summary: str
    remedy: str = ""  # none for an exit, whose cause is in that rank's log
    evidence: list[str] = []
    suspects: list[int] = []  # empty when no rank is at fault
    hosts: list[str] = []  # those at fault, or at the ends of the link
    ranks: list[RankState] = []
