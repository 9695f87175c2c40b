"""Decides `test`, `[ ]` and `[[ ]]` where they only compare text and numbers."""

import operator
import re
from collections.abc import Callable, Iterator

from tree_sitter import Node

from runyard.spec.dialects.shell.expansion import Expander
from runyard.spec.dialects.shell.syntax import Span
from runyard.spec.dialects.shell.variables import CannotFollow, Unknown, known

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_EQUALITY = {"=": True, "==": True, "!=": False}


def bracket_test(node: Node, expander: Expander) -> bool:
    # The grammar's tree does not have the shell's precedence, so only its words are used.
    spans = expander.source.spans(_leaves(node.children[1:-1]))
    line = expander.source.line(node)
    if node.children[0].type == "[[":
        return _extended_test(spans, expander, line)
    if node.children[0].type != "[":
        raise _undecided(line)
    return posix_test([known(field).text for field in expander.fields(spans)], line)


def posix_test(words: list[str], line: int) -> bool:
    """The number of words decides what they mean, so `[ -z $UNSET ]` is true."""
    match words:
        case []:
            return False
        case [word]:
            return bool(word)
        case ["-z" | "-n" as test, word]:
            return bool(word) == (test == "-n")
        case [left, test, right] if test in _EQUALITY:
            return (left == right) == _EQUALITY[test]
        case [left, test, right] if test in _NUMERIC:
            if all(re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", side) for side in (left, right)):
                return _NUMERIC[test](int(left), int(right))
        case ["!", *rest] if len(rest) <= 3 and (len(rest) != 2 or rest[0] not in ("-a", "-o")):
            return not posix_test(rest, line)
        case _ if "(" not in words:
            for joint, combine in (("-o", any), ("-a", all)):
                if joint in words[1:-1]:
                    at = words.index(joint, 1)
                    return combine([posix_test(words[:at], line), posix_test(words[at + 1 :], line)])
    raise _undecided(line)


def _extended_test(spans: list[Span], expander: Expander, line: int) -> bool:
    written = [expander.source.between(span[0].start_byte, span[-1].end_byte) for span in spans]
    if any(node.type in "()" for span in spans for node in span):
        raise _undecided(line)
    for joint, decisive in (("||", True), ("&&", False)):
        if joint in written:
            at = written.index(joint)
            if _extended_test(spans[:at], expander, line) == decisive:
                return decisive
            return _extended_test(spans[at + 1 :], expander, line)
    if written[:1] == ["!"]:
        return not _extended_test(spans[1:], expander, line)
    if len(spans) == 3 and written[1] in _EQUALITY:
        return expander.matches(known(expander.joined(spans[0])).text, spans[2]) == _EQUALITY[written[1]]
    return posix_test([known(expander.joined(span)).text for span in spans], line)


def _leaves(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from _leaves(node.children) if node.type.endswith("_expression") else [node]


def _undecided(line: int) -> CannotFollow:
    return CannotFollow(Unknown(line, "this test can only be decided by running it"))
