"""Which of a log's exceptions ended its process, and the chain of exceptions that led to it."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from runyard.diagnose.findings import Finding, finding
from runyard.diagnose.reading import Line, quoted
from runyard.diagnose.tracebacks import Traceback, rank_of

# These only pass on what another process raised, or what was done to this one.
_RELAYED = re.compile(
    r"ChildFailedError|SignalException|ProcessRaisedException|KeyboardInterrupt|Horovod det"
)
# What launchers and libraries print after a job's last words.
_AFTERMATH = re.compile(
    r"^\W*$|^(?:runyard|wandb|srun|slurmstepd|make(?:\[\d+\])?): |HYDRA_FULL_ERROR|resource_tracker"
    r"|warnings\.warn\(|destroy_process_group|\d(?:it/s|s/it)|\?it/s|^ERROR conda\.cli"
)
_UNRELATED = re.compile("CalledProcessError|KeyboardInterrupt")  # which may follow a handled exception
_CONTINUES = re.compile(r"[ \t](?! *\d+%\|)")  # a progress bar may begin with a space too
_HYDRAS_END = "HYDRA_FULL_ERROR"
_LONGEST_CHAIN = 6
_MESSAGE_LINES = 20


@dataclass(frozen=True)
class Uncaught:
    """An exception that ended one of a run's Python processes, as that process noted."""

    name: str
    lines: int
    is_the_jobs: bool  # and not a child's, which the job may have outlived


def read_uncaught(folder: Path) -> list[Uncaught]:
    notes = (path.read_text(errors="replace") for path in sorted(folder.glob("uncaught-*.txt")))
    found = re.findall(r"^(\w+) (\d{1,9}) ([01])$", "".join(notes), re.MULTILINE)
    return [Uncaught(name, int(lines), flag == "1") for name, lines, flag in found]


def last_words(lines: Iterable[Line]) -> list[Line]:
    return [line for line in lines if not _AFTERMATH.search(line.text)]


@dataclass
class Chain:
    """A process's last exception, after those that led to it."""

    links: list[Traceback]

    @classmethod
    def after(cls, earlier: "Chain | None", traceback: Traceback, uncaught: list[Uncaught]) -> "Chain":
        passes_on = _RELAYED.search(traceback.error) or "CalledProcessError" in traceback.error
        if earlier is None or not (traceback.is_chained or passes_on):
            return cls([traceback])
        was_handled = (
            uncaught and not earlier.noted(uncaught) and earlier.followed_by(traceback.before, uncaught)
        )
        if was_handled and not traceback.is_chained and _UNRELATED.search(traceback.error):
            return cls([traceback])
        links = [*earlier.links, traceback]
        return cls(links if len(links) <= _LONGEST_CHAIN else [links[0], *links[2:]])

    @property
    def own(self) -> list[Traceback]:
        """Without the reports of a child's failure, if the child's own is here."""
        links = [link for link in self.links if not _RELAYED.search(link.error)]
        return [link for link in links if "CalledProcessError" not in link.error] or links

    @property
    def end(self) -> Line:
        return self.links[-1].lines[-1]

    def noted(self, uncaught: list[Uncaught]) -> Uncaught | None:
        return _note_of(self.links[-1], uncaught)

    def followed_by(self, tail: list[Line], uncaught: list[Uncaught]) -> list[Line]:
        """What the job printed later, which shows that it may have gone on."""
        noted = self.noted(uncaught)
        if (noted and noted.is_the_jobs) or _RELAYED.search(self.links[-1].error):
            return []
        end = [self.end, *_message(self.links[-1], uncaught)][-1]
        later = [line for line in tail if line.number > end.number]
        return last_words(later) or [line for line in later if line.shows_progress and not noted]

    def found(self, tail: list[Line], uncaught: list[Uncaught]) -> Finding:
        first, last = self.own[0], self.own[-1]
        where = "" if last.rank is None else f" on rank {last.rank}"
        cause = f"An exception{where}: {_headline(last, uncaught)}"
        if first.error != last.error:
            cause = f"{cause.rstrip('.')}. It began with {_headline(first, uncaught)}"
        shown = [link for link in self.links if not _RELAYED.search(link.error)]
        evidence = list(last_words(shown[0].before)) if "CalledProcessError" in shown[0].error else []
        for link in shown:
            evidence += [*link.lines, *_message(link, uncaught)[:_MESSAGE_LINES]]
        later = last_words(line for line in tail if line.number > evidence[-1].number)
        later = [line for line in later if last.rank is None or rank_of(line.text) == last.rank]
        return finding(cause, [*evidence, *later[-3:] * (shown == self.links)], _remedy(first, last))


def _note_of(traceback: Traceback, uncaught: list[Uncaught]) -> Uncaught | None:
    name = traceback.error.partition(":")[0].rpartition(".")[2]
    return next((one for one in reversed(uncaught) if one.name == name), None)


def _message(traceback: Traceback, uncaught: list[Uncaught]) -> list[Line]:
    """The further lines of its message."""
    after, noted = traceback.after, _note_of(traceback, uncaught)
    if noted is not None:
        lines = after[: noted.lines - 1]
    elif any(_HYDRAS_END in line.text for line in after):  # Hydra prints the exception itself, and exits
        lines = list(itertools.takewhile(lambda line: _HYDRAS_END not in line.text, after))
    else:
        lines = list(itertools.takewhile(lambda line: _CONTINUES.match(line.text[traceback.indent :]), after))
    return [line for line in lines if line.text[traceback.indent :].strip()]


def _headline(traceback: Traceback, uncaught: list[Uncaught]) -> str:
    more = _message(traceback, uncaught)[:1] if traceback.error.endswith(":") else []
    return quoted(" ".join([traceback.error, *(line.text[traceback.indent :].strip() for line in more)]))


def _remedy(first: Traceback, last: Traceback) -> str:
    if "BdbQuit" in last.error or last.error.startswith("EOFError: EOF when reading a line"):
        return "The job asked for a terminal, and had none. Start it with: runyard run --interactive"
    if module := re.match(r"ModuleNotFoundError: No module named '([\w.]+)'", last.error):
        return (
            f"Install what provides {module[1]} for the Python that runs the job, or correct the import. "
            "If it is part of the project, run or fork with env.PYTHONPATH=FOLDER_THAT_HOLDS_IT"
        )
    places = " and ".join(dict.fromkeys(quoted(link.place) for link in (first, last)))
    return f"Correct the code or its input at {places}."
