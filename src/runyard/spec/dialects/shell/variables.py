"""A script's words, known or not until it runs, and its variables and arguments at one point of it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Word:
    text: str
    line: int | None = None  # where it was written; None if it came from outside the script


@dataclass(frozen=True)
class Unknown:
    line: int
    reason: str


class CannotFollow(Exception):
    def __init__(self, unknown: Unknown) -> None:
        self.unknown = unknown


Field = Word | Unknown


def known(field: Field) -> Word:
    if isinstance(field, Unknown):
        raise CannotFollow(field)
    return field


def text_of(field: Field) -> str:
    """The text, for telling what kind of word this is. An unknown one is of no kind."""
    return field.text if isinstance(field, Word) else ""


Value = tuple[Field, ...] | Unknown
"""As in bash, a plain value is an array of one, and an unset one an array of none."""

ARGUMENTS = "@"
_SET_BY_THE_SHELL = {
    "RANDOM",
    "SECONDS",
    "EPOCHSECONDS",
    "HOSTNAME",
    "LINENO",
    "PPID",
    "UID",
    "OSTYPE",
    *"$?!-",
}


@dataclass
class Variables:
    values: dict[str, Value]
    exported: dict[str, None] = field(default_factory=dict)  # by the script itself, in order
    others: Unknown | None = None  # stands for unset names, once something unread may have set them
    doubt: Unknown | None = None  # set inside a part that may or may not run
    empty_reads: list[str] = field(default_factory=list)  # tells what a guard was asking for

    def copy(self) -> "Variables":
        return Variables(dict(self.values), dict(self.exported), self.others, self.doubt)

    def get(self, name: str, line: int) -> tuple[Field, ...]:
        if name.isdigit() and name != "0":
            return self.get(ARGUMENTS, line)[int(name) - 1 :][:1]
        if name in _SET_BY_THE_SHELL and name not in self.values:
            raise CannotFollow(Unknown(line, f"${name} is set by the running shell"))
        if isinstance(value := self.values.get(name, self.others or ()), Unknown):
            raise CannotFollow(value)
        if name.isidentifier() and not any(isinstance(item, Unknown) or item.text for item in value):
            self.empty_reads.append(name)
        return value

    def assign(self, name: str, value: Value) -> None:
        if self.doubt and _texts(value) != _texts(self.values.get(name, self.others or ())):
            value = self.doubt
        self.values[name] = value

    def forget(self, unknown: Unknown) -> None:
        """Something unread may have set any variable. Those that the user passed in are taken to hold."""
        self.others = unknown
        for name, value in self.values.items():
            is_from_outside = isinstance(value, tuple) and all(item.line is None for item in value) and value
            if name not in (ARGUMENTS, "0", "PWD", "BASH_SOURCE") and not is_from_outside:
                self.values[name] = unknown


def _texts(value: Value) -> object:
    return (
        value
        if isinstance(value, Unknown)
        else [item.text if isinstance(item, Word) else item for item in value]
    )
