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
        said = {_arity(call) if call else 0 for call in self._declared.get(flag, [])}
        return next(iter(said)) if len(said) == 1 else None

    def repeats(self, flag: str) -> bool:
        """Whether it takes a list as `--tag a --tag b`."""
        calls = self._declared.get(flag, [])
        return self.arity(flag) == 1 and all(call and _appends(call) for call in calls)

    @functools.cached_property
    def _declared(self) -> dict[str, list[ast.Call | None]]:
        """None stands for one of a pair of switches."""
        declared: dict[str, list[ast.Call | None]] = {}
        for source in self._sources():
            for call in _declarations(source):
                for name in call.args:
                    if isinstance(name, ast.Constant) and isinstance(name.value, str):
                        on, is_pair, off = name.value.partition("/--")  # click's `--amp/--no-amp`
                        for flag in (on, f"--{off}") if is_pair else (on,):
                            declared.setdefault(flag, []).append(None if is_pair else call)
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
