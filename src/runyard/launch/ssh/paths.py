"""Turns this machine's paths into the other's, and back.

A path that is sent or mapped keeps its whole name below a folder that stands for `/` there, so relative
paths mean the same on both machines.
"""

import functools
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from runyard.spec.shell_quoting import quote_after
from runyard.store import records
from runyard.store.records import Request, RunRecord
from runyard.store.sweeps import SweepRecord

T = TypeVar("T")
_BEFORE = r"""(?<![^\s=,:;'"(<>|&@\[])"""
_AFTER = r"""(?![^\s/,:;'")<>|&@\]])"""
_ALWAYS = ("directory", "typed_in", "root", "file")  # of a job, a blueprint, its code or its record
_USERS_OWN = ("config", "env", "spelling", "values", "overrides", "trials", "data")


class Paths:
    def __init__(self, base: str, home: str, moved: Collection[str] = ()) -> None:
        """`base` is on the other machine. `home`, and the `moved` paths that have a place there, are here."""
        self.root = f"{base}/files"
        self.far_home = f"{base}/runs"
        self._home = home
        self._moved = moved

    def far(self, path: str) -> str:
        if Path(path).is_relative_to(self._home):
            return self.far_home + path[len(self._home) :]
        return self.root + path.rstrip("/")

    def outward(self, value: T) -> T:
        return _converted(value, self._outward, self.far)

    def homeward(self, value: T) -> T:
        return _converted(value, self._homeward, lambda path: self._homeward(path, False) or "/")

    def _outward(self, text: str, is_shell: bool) -> str:
        def moved(match: re.Match[str]) -> str:
            quote = functools.partial(quote_after, text[: match.start()]) if is_shell else str
            if match[0] == self._home:
                return quote(self.far_home)
            if match[0].startswith("~"):
                return quote(self.root + os.path.expanduser("~")) + match[0][1:]
            return quote(self.root) + match[0]

        return self._pattern.sub(moved, text) if "/" in text else text

    def _homeward(self, text: str, is_shell: bool) -> str:
        for far, near in ((self.far_home, self._home), (self.root, "")):
            for opening in ('"', "", "'") if is_shell else ():
                text = text.replace(quote_after(opening, far), near and quote_after(opening, near))
            text = text.replace(far, near)
        return text

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        own = os.path.expanduser("~/")
        names = [*self._moved, *(f"~/{path[len(own) :]}" for path in self._moved if path.startswith(own))]
        # The home comes first, since it may be inside the project.
        choices = "|".join(map(re.escape, [self._home, *sorted(names, key=len, reverse=True)]))
        return re.compile(f"{_BEFORE}(?:{choices}){_AFTER}")


def record_kind(name: str) -> type[RunRecord | Request | SweepRecord] | None:
    """Of the files that hold paths, by their names inside a run's or a sweep's folder."""
    if name == "run.json":
        return RunRecord
    if re.fullmatch(r"attempt-\d+/request\.json", name):
        return Request
    return SweepRecord if re.fullmatch(r"sweep-\d+\.json", name) else None


def rewrite(path: Path, kind: type[T], change: Callable[[T], T]) -> None:
    records.write(path, change(records.require(path, kind)))


def _converted(value: T, text: Callable[[str, bool], str], path: Callable[[str], str]) -> T:
    def visit(item: Any, key: str, is_users: bool) -> Any:
        if isinstance(item, dict):
            if key == "target":  # its settings mean what they say on either machine
                return item if not is_users else {name: visit(one, name, True) for name, one in item.items()}
            is_users = is_users or key in _USERS_OWN
            # Fingerprints are kept by path.
            rename = (lambda name: text(name, False)) if key == "data" else str
            return {rename(name): visit(one, name, is_users) for name, one in item.items()}
        if isinstance(item, list | tuple):
            inner = "command" if key == "notify" and not is_users else ""  # each is a line for the shell
            return [visit(one, inner, is_users or key in _USERS_OWN) for one in item]
        if not isinstance(item, str):
            return item
        if key in _ALWAYS and not is_users and item.startswith("/"):
            return path(item)
        return text(item, key == "command")

    return msgspec.convert(visit(msgspec.to_builtins(value), "", False), type(value))
