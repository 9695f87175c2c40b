"""Has a shell note each command before it starts it, since `set -e` stops without a word.

The notes go to the supervisor's folder on this node, and `why` reads the last. Only the main shell's own flow
is noted: a failure in a function or a subshell is that of the line that ran it.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from runyard.launch.job.shell_syntax import PLACE, ShellText, operators
from runyard.store.shell_places import ShellPlace

if TYPE_CHECKING:
    from tree_sitter import Node

_BLOCKS = ("program", "compound_statement", "do_group", "else_clause")
_BODY_AFTER = {"if_statement": "then", "elif_clause": "then", "case_item": ")"}
_HOLDERS = ("for_statement", "c_style_for_statement", "while_statement", "case_statement")
_PARTS = ("do_group", "elif_clause", "else_clause", "case_item")
_CHANGED_BY_A_NOTE = re.compile(rb"PIPESTATUS|\$\{?_\b")


class Places(ShellText):
    """`marked` has a plain command at each place, which other edits pass over. `filled` completes them."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._places: list[str] = []
        if self.nodes and not _CHANGED_BY_A_NOTE.search(self.source):
            self._visit(self.root)
        if len(self._places) < 2 and not re.search(r"[|`]|[$<]\(", text):
            self.edits = []
        self.marked = self.edited()

    def filled(self, text: str) -> str:
        def call(mark: re.Match[str]) -> str:
            # `&& :` keeps `$?` without failing, and the redirection hides the call from `set -x`.
            place, ending = shlex.quote(self._places[int(mark[1])]), " && :" if mark[2] else ""
            return f"{{ {PLACE} {place}{ending}; }} 2>/dev/null"

        return re.sub(rf"{PLACE} (\d+)(?=(;)?)", call, text)

    def _visit(self, node: "Node") -> None:
        for statement in _statements_in(node):
            is_background = statement.next_sibling is not None and statement.next_sibling.type == "&"
            joints = operators(statement)
            if is_background or any(joint.type == "||" for joint in joints):
                joints = []
            starts = [statement.start_byte, *(joint.end_byte for joint in joints)]
            ends = [*(joint.start_byte for joint in joints), statement.end_byte]
            for start, end in zip(starts, ends, strict=True):
                form = "{} {}; " if start == statement.start_byte else " {} {} &&"
                self.insert(start, form.format(PLACE, len(self._places)))
                self._places.append(self._described(start, end))
            if not is_background:
                self._visit(statement.children[0] if statement.type == "redirected_statement" else statement)
        for part in node.children if node.type in (*_HOLDERS, "if_statement") else ():
            if part.type in _PARTS:
                self._visit(part)

    def _described(self, start: int, end: int) -> str:
        text = self.source[start:end].lstrip(b" \t\\\n")
        number = self.source.count(b"\n", 0, end - len(text)) + 1
        return f"line {number}: {on_one_line(os.fsdecode(text))}"


def read_notes(folder: Path, scrub: Callable[[str], str]) -> dict[str, ShellPlace]:
    """By rank, the last place that its shell got to, and the stage of a pipe that failed there, if known."""
    found = {}
    for path in folder.glob("shell-*-place"):
        place = path.read_text(errors="replace").partition("\n")[0]
        failed = path.with_name(path.name.removesuffix("place") + "stage")
        lines = failed.read_text(errors="replace").split("\n") if failed.exists() else []
        stage = "".join(lines[1:2]) if lines[:1] == [place] else ""
        found[path.name.split("-")[1]] = ShellPlace(scrub(place), scrub(stage))
    return found


def on_one_line(command: str) -> str:
    first, *more = re.sub(r"\s*\\\n\s*|(?<=\|)\s*\n\s*", " ", command.strip()).split("\n")
    return first + " ..." * bool(more)


def _statements_in(node: "Node") -> Iterator["Node"]:
    is_in_body = node.type in _BLOCKS and not (node.children and node.children[0].type == "((")
    for child in node.children:
        if is_in_body and child.is_named and child.type not in (*_PARTS, "comment", "function_definition"):
            yield child
        is_in_body |= child.type == _BODY_AFTER.get(node.type)
