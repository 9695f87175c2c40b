"""Reads a foreign file key by key, so that every key is used, or listed as having no effect."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from runyard.base.errors import UserError, did_you_mean
from runyard.spec.draft import Draft
from runyard.spec.values import Spelled, Tree, as_text, parse_scalar, plain
from runyard.spec.yaml_tree import LinedDict, LinedList

_SUFFIXES = re.compile(r"(?:\.(?:ya?ml|json|sh))?(?:\.(?:txt|md))?$", re.IGNORECASE)
_HOLDS_TEXT = re.compile(
    r"(?:^|[_.-])(?:precision|name|version|path|dir|folder|file|type|tag|id|gpu|device|split)s?$",
    re.IGNORECASE,
)
_MOST_HINTS = 50  # finding a near key is slow, and a file may hold any number of unknown ones

T = TypeVar("T")


def stem_of(path: Path) -> str:
    """`train` for `train.yaml` and for `train.yaml.txt`."""
    return _SUFFIXES.sub("", path.name, count=1) or "job"


@dataclass
class Reading:
    """One pass over one file."""

    path: Path
    dialect: str
    fill: Callable[[str, str], str] = lambda text, place: text  # puts the submitter's variables into a text
    notes: list[str] = field(default_factory=list)
    unset: dict[str, str] = field(default_factory=dict)  # by a missing variable's stand-in, what is needed
    without_effect: dict[str, None] = field(default_factory=dict)
    sections: list["Section"] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def lacks_variable(self, text: str) -> bool:
        return any(stand_in in text for stand_in in self.unset)

    def draft(self, data: Tree, name: str, places: dict[str, str]) -> Draft:
        """`command: None` stays, and stands for a job that does not say what to run."""
        data = {
            key: value for key, value in data.items() if key == "command" or value not in (None, {}, [], "")
        }
        return Draft(data, self.folder, name, self.dialect, places)

    def finish(self, drafts: list[Draft]) -> list[Draft]:
        if self.without_effect:
            self.notes.append(f"No effect here: {', '.join(self.without_effect)}.")
        unknown = {(place, key): section for section in self.sections for place, key in section.unread()}
        for number, ((place, key), section) in enumerate(unknown.items()):
            near = difflib.get_close_matches(key, section.asked, n=1) if number < _MOST_HINTS else []
            hint = f" Did you mean '{near[0]}'?" if near else ""
            self.notes.append(f"{place}: {section.label(key)} is unknown, so it has no effect here.{hint}")
        drafts[0].notes[:0] = self.notes
        drafts[0].missing[:0] = self.unset.values()
        return drafts


class Section:
    """A mapping of the file. A key that is absent or empty gives None, as does one that lacks a variable."""

    def __init__(self, tree: LinedDict, reading: Reading, name: str = "", line: int = 1) -> None:
        self.tree, self.reading, self.asked = tree, reading, set[str]()
        self._name, self._line = name, line
        reading.sections.append(self)

    def __bool__(self) -> bool:
        return bool(self.tree)

    def label(self, key: str) -> str:
        return ".".join(part for part in (self._name, key) if part)

    def place(self, key: str = "") -> str:
        return f"{self.reading.path}:{self.tree.lines.get(key, self._line)}"

    def error(self, key: str, problem: str) -> UserError:
        """`problem` continues a sentence that starts with the key."""
        return UserError(f"{self.place(key)}: {self.label(key) or 'the file'} {problem}")

    def unread(self) -> list[tuple[str, str]]:
        return [(self.place(key), key) for key in self.tree if key not in self.asked]

    def raw(self, key: str) -> Any:
        self.asked.add(key)
        value = self.tree.get(key)
        return None if isinstance(value, Spelled) and value.value is None else value

    def no_effect(self, *keys: str) -> None:
        for key in keys:
            value = self.raw(key)
            if value not in (None, {}, []):
                parts = [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]
                self.reading.without_effect |= dict.fromkeys(map(self.label, parts))

    def text(self, key: str) -> str | None:
        value = self.raw(key)
        return None if value is None else self.reading.fill(self.word(key, value), self.place(key))

    def required(self, key: str) -> str:
        if not (text := self.text(key)):
            raise self.error(key, "is required.")
        return text

    def parsed(self, key: str, parse: Callable[[str], T]) -> T | None:
        if not (text := self.text(key)) or self.reading.lacks_variable(text):
            return None
        try:
            return parse(text.strip())
        except (ValueError, OverflowError) as error:
            raise self.error(key, f"is wrong: {error}.") from None

    def number(self, key: str) -> float | None:
        return self.parsed(key, to_number)

    def whole(self, key: str, least: int = 0) -> int | None:
        if (number := self.number(key)) is not None and (number % 1 or not least <= number < 1e15):
            raise self.error(key, f"should be a whole number from {least} up, not {number}.")
        return None if number is None else int(number)

    def one_of(self, key: str, choices: Sequence[str]) -> str | None:
        if (text := self.parsed(key, str.lower)) is not None and text not in choices:
            raise self.error(key, f"cannot be '{text}'. {did_you_mean(text, choices)}")
        return text

    def written_words(self, key: str) -> list[tuple[str, str]]:
        """A list of texts, or one text, before variables are put in; each with its place."""
        if not isinstance(value := self.raw(key), LinedList):
            return [] if value is None else [(self.word(key, value), self.place(key))]
        places = [f"{self.reading.path}:{line}" for line in value.lines]
        pairs = zip(value, places, strict=True)
        return [(self.word(key, item, place), place) for item, place in pairs if item is not None]

    def words(self, key: str) -> list[str]:
        return [self.reading.fill(text, place) for text, place in self.written_words(key)]

    def word(self, key: str, value: Any, place: str = "") -> str:
        if isinstance(value, dict | list):
            kind = "a list" if isinstance(value, list) else "a mapping; text that holds ': ' or starts with {"
            remedy = "." if isinstance(value, list) else " needs quotes."
            raise UserError(
                f"{place or self.place(key)}: {self.label(key)} should hold text, not {kind}{remedy}"
            )
        return as_text(value)

    def variables(self, key: str) -> dict[str, str]:
        env = self.section(key)
        return {self.reading.fill(name, env.place(name)): env.text(name) or "" for name in env.tree}

    def section(self, key: str) -> "Section":
        if (value := self.raw(key)) is not None and not isinstance(value, LinedDict):
            raise self.error(key, f"should be a mapping, not {_describe(value)}.")
        return Section(
            value or LinedDict(), self.reading, self.label(key), self.tree.lines.get(key, self._line)
        )

    def sections(self, key: str) -> list["Section"]:
        if (items := self.raw(key)) is None:
            return []
        if not isinstance(items, LinedList):
            raise self.error(key, f"should be a list whose entries start with '- ', not {_describe(items)}.")
        found = []
        for item, line in zip(items, items.lines, strict=True):
            if not isinstance(item, LinedDict):
                problem = f"each entry of {self.label(key)} should be a mapping, not {_describe(item)}"
                raise UserError(f"{self.reading.path}:{line}: {problem}.")
            found.append(Section(item, self.reading, self.label(key), line))
        return found


def to_number(text: str) -> float:
    number = plain(parse_scalar(text.strip()))
    if type(number) not in (int, float):
        raise ValueError(f"{text[:80]!r} is not a number")
    return number


def numeric(value: Any) -> Any:
    """A number that was written as text as that number, in the same spelling; anything else as it is."""
    if isinstance(value, str) and type(plain(number := parse_scalar(value))) in (int, float):
        return number
    return value


def holds_text(key: str) -> bool:
    """Whether quoted digits under this key are more likely a name, such as the precision "16.16"."""
    return _HOLDS_TEXT.search(key) is not None


def as_python_reads(value: Any) -> Any:
    """A value as a Python tool prints it back: `0.00001` as 1e-05, but `1e-5`, text to PyYAML, as it is."""
    if isinstance(value, Spelled):
        return value if re.fullmatch(r"[-+]?\d+[eE][-+]?\d+|[-+\d.]+[eE]\d+", value.text) else value.value
    return value if isinstance(value, str) else plain(value)


def texts_in(tree: Any) -> Iterator[str]:
    if isinstance(tree, dict | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from texts_in(item)
    elif isinstance(tree, str):
        yield tree


def _describe(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "a mapping"
    return repr(as_text(value)[:80])
