"""`sources.jsonl`: where an attempt's metrics come from, and which source counts when two give one metric.

A source adds a line before its first row of each name. The hook in a job's Python writes these lines too.
"""

import functools
import re
from collections.abc import Iterable
from typing import Literal

import msgspec

from runyard.store.run import Attempt, Run

LOGGED = "metrics.jsonl"  # by the trainer, or by runyard.log()
CAPTURED = "metrics-captured.jsonl"  # by the hook, from a script's calls to its libraries
EVENTS = "metrics-events.jsonl"  # by the supervisor, from TensorBoard's files
SCRAPED = "metrics-scraped.jsonl"  # by the supervisor, from what a command prints and from `metrics.json`
FILES = (SCRAPED, EVENTS, CAPTURED, LOGGED)  # the best comes last
SOURCES = "sources.jsonl"

Goal = Literal["minimize", "maximize"]

_SPLITS = {
    **dict.fromkeys(("train", "training"), ""),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "valid"),
    "test": "test",
}
_SHORT = {"accuracy": "acc", "learningrate": "lr", "perplexity": "ppl"}


class Declaration(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One line. It states one of these facts."""

    name: str = ""
    source: str = ""  # gives the metric `name`, in `file`
    file: str = CAPTURED
    goal: Goal | None = None  # of `name`, which may end in `*`
    asked: bool = False  # the user named this metric, so a better source's other name does not replace it
    continues: bool = False  # the attempt began among the files of the one before, with no `resume:`
    after_step: int | None = None  # the last step of the earlier attempts that this one does not redo


def declare(attempt: Attempt, declarations: Iterable[Declaration]) -> None:
    if lines := msgspec.json.Encoder().encode_lines(list(declarations)):
        with open(f"{attempt.folder}/{SOURCES}", "ab") as file:
            file.write(lines)


class Sources:
    """What an attempt has declared so far. One of 0.1.0 declared nothing, so all of its rows count."""

    def __init__(self, attempt: Attempt) -> None:
        self._path = f"{attempt.folder}/{SOURCES}"
        self._given: dict[str, dict[str, str]] = {file: {} for file in FILES}  # each name's source
        self._meanings: set[tuple[str, str]] = set()
        self._asked: set[str] = set()
        self.bytes_read = 0
        self.goals: dict[str, Goal] = {}
        self.continues = False
        self.after_step: int | None = None
        self.refresh()

    def refresh(self) -> None:
        try:
            with open(self._path, "rb") as file:
                file.seek(self.bytes_read)
                added = file.read()
        except FileNotFoundError:
            return
        for line in added.split(b"\n")[:-1]:
            self.bytes_read += len(line) + 1
            try:
                self._note(msgspec.json.decode(line, type=Declaration))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                continue

    def counts(self, file: str, name: str) -> bool:
        """The join: a name in a file counts unless a better source gives that metric."""
        if any(name in self._given[better] for better in FILES[FILES.index(file) + 1 :]):
            return False
        is_guess = file == SCRAPED and name not in self._asked and name not in self._given[SCRAPED]
        if is_guess and self._meanings and name.lower() == "epoch":  # on steps of its own, it would mislead
            return False
        return not (is_guess and _meaning(name) in self._meanings)

    def may_hide(self, file: str) -> bool:
        return any(self._given[better] for better in FILES[FILES.index(file) + 1 :])

    def source_of(self, file: str, name: str) -> str | None:
        return self._given[file].get(name)

    def _note(self, said: Declaration) -> None:
        if said.source and said.file in FILES:
            self._given[said.file].setdefault(said.name, said.source)
            if said.file != SCRAPED:
                self._meanings |= {_meaning(said.name), _meaning(said.name, whole=True)}
        if said.goal:
            self.goals[said.name] = said.goal
        if said.asked:
            self._asked.add(said.name)
        self.continues |= said.continues
        if said.after_step is not None and self.after_step is None:
            self.after_step = said.after_step


def declared_goal(run: Run, metric: str) -> Goal | None:
    """Whether the script told one of its libraries that lower or higher is better."""
    for attempt in reversed(run.attempts()):
        goals = Sources(attempt).goals
        if metric in goals:
            return goals[metric]
        for pattern, goal in goals.items():
            if pattern.endswith("*") and metric.startswith(pattern[:-1]):
                return goal
    return None


@functools.lru_cache(maxsize=4096)
def _meaning(name: str, *, whole: bool = False) -> tuple[str, str]:
    """A split and a quantity, which `val_loss`, `valid/loss` and `Loss/val` share.

    Unless `whole`, a group is left out, so that `charts/return` is the printed `return`.
    """
    parts = [re.findall(r"[^\W_]+", part) for part in name.lower().split("/")]
    split = next((_SPLITS[word] for part in parts for word in part if word in _SPLITS), "")
    rest = [text for part in parts if (text := "".join(word for word in part if word not in _SPLITS))]
    quantity = "".join(rest if whole else rest[-1:]) or name
    return split, _SHORT.get(quantity, quantity)
