"""What a command's Python script says of its own flags. The source is parsed, and never run."""

import ast
import functools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Arity = int | Literal["many"]
"""How many words follow a flag. A switch has none."""

_DECLARATIONS = {"add_argument", "add_option", "option"}  # argparse, optparse and click
_SWITCH_ACTIONS = re.compile(r"store_(?:true|false|const)|append_const|count|(?:\w+\.)*BooleanOptionalAction")
_OPPOSITE_ACTIONS = {"store_true": "store_false", "store_false": "store_true"}
_HYDRA = re.compile(rb"^\s*@hydra\.main\b|^from hydra import .*\bmain\b", re.MULTILINE)
_IMPORT = re.compile(rb"^(?:from|import) +([\w.]+)", re.MULTILINE)
_LARGEST_SOURCE = 1 << 20


@dataclass(frozen=True)
class Script:
    path: Path | None = None
    at: int = 0  # its place among the command's words
    start: Path = field(default_factory=Path)

    @functools.cached_property
    def uses_hydra(self) -> bool:
        return _HYDRA.search(_source(self.path)) is not None

    def arity(self, flag: str) -> Arity | None:
        """None if the script does not say, or says two things."""
        said = {0 if isinstance(call, str) else _arity(call) for call in self._declared.get(flag, [])}
        return next(iter(said)) if len(said) == 1 else None

    def repeats(self, flag: str) -> bool:
        """Whether it takes a list as `--tag a --tag b`."""
        calls = self._declared.get(flag, [])
        return self.arity(flag) == 1 and all(isinstance(call, ast.Call) and _appends(call) for call in calls)

    def opposite(self, flag: str) -> str | None:
        """The switch that undoes this one, as `--no-amp` does `--amp`."""
        found: set[str | None] = set()
        for call in self._declared.get(flag, []):
            if isinstance(call, str):
                found.add(call)
            elif (action := _options(call).get("action")) in _OPPOSITE_ACTIONS:
                found |= self._switches(_OPPOSITE_ACTIONS[action], _destination(flag, call)) or {None}
        return found.pop() if len(found) == 1 else None

    def _switches(self, action: str, destination: str) -> set[str]:
        return {
            flag
            for flag, calls in self._declared.items()
            for call in calls
            if flag.startswith("--") and isinstance(call, ast.Call)
            if (_options(call).get("action"), _destination(flag, call)) == (action, destination)
        }

    @functools.cached_property
    def _declared(self) -> dict[str, list[ast.Call | str]]:
        """One of a pair of switches has the other in place of its call."""
        declared: dict[str, list[ast.Call | str]] = {}
        for source in self._sources():
            for call in _declarations(source):
                for name in call.args:
                    if isinstance(name, ast.Constant) and isinstance(name.value, str):
                        for flag, meaning in _meanings(name.value, call).items():
                            declared.setdefault(flag, []).append(meaning)
        return declared

    def _sources(self) -> Iterator[bytes]:
        """The script, and the project's modules that it imports, where parsers are often kept."""
        if self.path is not None:
            yield (source := _source(self.path))
            for module in dict.fromkeys(_IMPORT.findall(source)):
                name = module.decode().replace(".", os.sep) + ".py"
                yield _source(self.path.parent / name) or _source(self.start / name)


def script_of(words: Sequence[str], directory: Path) -> Script:
    for at, word in enumerate(words):
        names = [word] if word.endswith(".py") else []
        if at and words[at - 1] == "-m":
            module = word.replace(".", os.sep)
            names = [f"{module}.py", f"{module}/__main__.py", f"src/{module}.py"]
        for name in names:
            if os.path.isfile(directory / name):
                return Script(directory / name, at, directory)
    return Script()


def _source(path: Path | None) -> bytes:
    try:
        return path.read_bytes() if path is not None and path.stat().st_size <= _LARGEST_SOURCE else b""
    except (OSError, ValueError):
        return b""


def _declarations(source: bytes) -> Iterator[ast.Call]:
    if not any(f".{name}(".encode() in source for name in _DECLARATIONS):
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # it may be written for another Python
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _DECLARATIONS:
            yield node


def _options(call: ast.Call) -> dict[str | None, str]:
    return {keyword.arg: ast.unparse(keyword.value).strip("'") for keyword in call.keywords}


def _meanings(name: str, call: ast.Call) -> dict[str, ast.Call | str]:
    on, is_pair, off = name.partition("/--")  # click's `--amp/--no-amp`
    if is_pair:
        return {on: f"--{off}", f"--{off}": on}
    if name.startswith("--") and _options(call).get("action", "").endswith("BooleanOptionalAction"):
        return {name: f"--no-{name[2:]}", f"--no-{name[2:]}": name}
    return {name: call}


def _destination(flag: str, call: ast.Call) -> str:
    return _options(call).get("dest", flag[2:].replace("-", "_"))


def _appends(call: ast.Call) -> bool:
    given = _options(call)
    return given.get("action") == "append" or given.get("multiple") == "True"


def _arity(call: ast.Call) -> Arity | None:
    given = _options(call)
    action, count = given.get("action", "store"), given.get("nargs", "1")
    if _SWITCH_ACTIONS.fullmatch(action) or "True" in (given.get("is_flag"), given.get("count")):
        return 0
    if count in ("+", "*"):
        return "many"
    is_plain = None not in given and "flag_value" not in given and action in ("store", "append", "extend")
    return int(count) if is_plain and count.isdecimal() else None
