"""A script's syntax tree, from tree-sitter's bash grammar."""

import bisect
import itertools
import re
from collections.abc import Iterable

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

Span = list[Node]
"""The nodes that make up one word."""

_MOST_REPAIRS = 20


class Source:
    def __init__(self, text: str) -> None:
        parser = Parser(Language(tree_sitter_bash.language()))
        self._bytes = text.encode(errors="replace") + b"\n"
        self.root = parser.parse(self._bytes).root_node
        for _ in range(_MOST_REPAIRS):
            if (repaired := self._with_spaces_quoted() or self._with_commands_ended()) is None:
                break
            self._bytes = repaired
            self.root = parser.parse(self._bytes).root_node
        self._breaks = [match.start() for match in re.finditer(b"\n", self._bytes)]

    def between(self, start: int, end: int) -> str:
        return self._bytes[start:end].decode(errors="replace")

    def text(self, node: Node) -> str:
        return self.between(node.start_byte, node.end_byte)

    def line(self, node: Node) -> int:
        return bisect.bisect_left(self._breaks, node.start_byte) + 1

    def spans(self, nodes: Iterable[Node]) -> list[Span]:
        """Group nodes into words. The grammar splits some that the shell does not, as at a continuation."""
        spans: list[Span] = []
        for node in nodes:
            if spans and not self.between(spans[-1][-1].end_byte, node.start_byte).replace("\\\n", ""):
                spans[-1].append(node)
            else:
                spans.append([node])
        return spans

    def first_error(self) -> Node | None:
        node = self.root
        while inner := next((child for child in node.children if child.has_error), None):
            node = inner
        if node.is_error:  # it may begin with sound statements
            return next((child for child in node.children if not child.is_named and child.type != ";"), node)
        if node.is_missing:  # such as the `fi` of an `if`, which is the line to name
            return node.parent
        return node if node.has_error else None

    def _with_spaces_quoted(self) -> bytes | None:
        """The grammar drops an escaped space at the edge of a word, but keeps a quoted one."""

        def quoted(escape: re.Match[bytes]) -> bytes:
            owner = self.root.descendant_for_byte_range(*escape.span())
            is_dropped = (
                owner and owner.children and owner.type not in ("string", "expansion", "heredoc_body")
            )
            return b"'%s'" % escape[1] if escape[1] in b" \t" and is_dropped else escape[0]

        repaired = re.sub(rb"\\(.)", quoted, self._bytes)
        return None if repaired == self._bytes else repaired

    def _with_commands_ended(self) -> bytes | None:
        """The grammar joins a line such as `a=1 b=2` to the next, unless it ends with `;`."""
        ends, nodes = set(), [self.root]
        while nodes:
            node = nodes.pop()
            nodes += node.children
            if node.type in ("command", "variable_assignments", "declaration_command"):
                for left, right in itertools.pairwise(
                    child for child in node.children if child.type != "comment"
                ):
                    gap = self.between(left.end_byte, right.start_byte)
                    if "\n" in gap.replace("\\\n", "") or "#" in gap:
                        ends.add(left.end_byte)
        cuts = itertools.pairwise([0, *sorted(ends), len(self._bytes)])
        return b";".join(self._bytes[start:end] for start, end in cuts) if ends else None


def statements(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.is_named and node.type != "comment"]
