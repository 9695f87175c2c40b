"""Rebuilds the indentation that a copy from a web page lost, where the format's keys leave one reading."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from runyard.base.errors import UserError
from runyard.spec.dialects.outlines import ANY, NEEDS, Outline

MAX_LINES = 3000
_MOST_READINGS = 100
_FREE_KEY_COST, _EMPTY_SECTION_COST = 1, 3  # a key of the format's is likelier than a name that equals it

_OPENERS = ("[", "{", '"', "'")
_LINE = re.compile(
    r"""(?P<dash>-(?:[ \t]+|$))?(?:(?P<key>(?!--)[\w./+<@-]+|'[^']*'|"[^"]*")[ \t]*:(?:[ \t]+|$))?"""
    r"(?:(?P<anchor>&\S+)[ \t]*)?(?P<value>.*)"
)
_FLOW_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*("?)|'(?:[^']|'')*('?)|(?<!\S)#.*|[\[\]{}]""", re.DOTALL)


@dataclass(frozen=True)
class Line:
    number: int
    is_item: bool
    key: str | None
    value: str  # without an anchor or a comment; empty if what the key holds is on the next lines
    has_anchor: bool
    continued_on: list[int]


class _Open(NamedTuple):
    shape_id: int  # outlines cannot be hashed
    seen: frozenset[str] = frozenset()


class _Reading(NamedTuple):
    cost: int
    depths: tuple[int, ...]
    rival: tuple[int, ...] | None = None  # other depths that cost the same and lead to the same place


def flat_lines(text: str) -> list[Line]:
    """The lines that start a key or a list entry, or none if any line is indented."""
    if re.search(r"^[ \t]+[^\s#]", text, re.MULTILINE) or text.strip().count("\n") > MAX_LINES:
        return []
    lines: list[Line] = []
    unclosed, in_block = "", False
    first = text.count("\n", 0, len(text) - len(text.lstrip())) + 1
    for number, row in enumerate(text.strip().split("\n"), start=first):
        if not row.strip() or (not unclosed and not in_block and row.lstrip().startswith(("#", "---", "%"))):
            continue
        match = _LINE.fullmatch(row)
        assert match is not None
        if unclosed or not (match["dash"] or match["key"]):
            if not lines:
                return []
            lines[-1].continued_on.append(number)
            value = row if unclosed or (not lines[-1].value and len(lines[-1].continued_on) == 1) else ""
        else:
            value = "" if match["value"].startswith("#") else match["value"]
            key = match["key"] and match["key"].strip("'\"")
            lines.append(Line(number, bool(match["dash"]), key, value, bool(match["anchor"]), []))
            in_block = value.startswith(("|", ">"))
        unclosed = _still_open(f"{unclosed} {value}".strip())
    return lines


def lacks_indentation(lines: list[Line], outline: Outline) -> bool:
    """False for a file that means something as it is, with every key at the top level."""
    keys = [line.key for line in lines if not line.is_item]
    if len(set(keys)) == len(keys) and all(key in outline for key in keys):
        return any(line.continued_on and not line.value.startswith(_OPENERS) for line in lines)
    return any(
        after.key and not after.is_item and (line.key if line.is_item else _opens_mapping(line, outline))
        for line, after in itertools.pairwise(lines)
    )


def depths_by_outline(lines: list[Line], outline: Outline, source: str) -> list[int]:
    """Follows every reading that the outline allows, and takes the likeliest if there is just one."""
    shapes: dict[int, Any] = {id(outline): outline}
    readings: dict[tuple[_Open, ...], _Reading] = {(_Open(id(outline)),): _Reading(0, ())}
    for line in lines:
        following: dict[tuple[_Open, ...], _Reading] = {}
        for stack, reading in readings.items():
            for depth, cost, opened in _steps(stack, line, shapes):
                rival = reading.rival and (*reading.rival, depth)
                new = _Reading(reading.cost + cost, (*reading.depths, depth), rival)
                following[opened] = _better(following.get(opened), new)
        if not following:
            raise unsettled(source, line, "fits nowhere")
        if len(following) > _MOST_READINGS:
            following = dict(sorted(following.items(), key=lambda pair: pair[1].cost)[: _MOST_READINGS // 2])
        readings = following
    best = None
    for stack, reading in readings.items():
        if (closing := _closing_cost(stack, shapes)) is not None:
            best = _better(best, reading._replace(cost=reading.cost + closing))
    if best is None:
        raise unsettled(source, lines[-1], "leaves a section incomplete")
    if best.rival:
        pairs = zip(lines, best.depths, best.rival, strict=True)
        raise unsettled(
            source, next(line for line, one, other in pairs if one != other), "fits in several places"
        )
    return list(best.depths)


def depths_of_named_configs(lines: list[Line], source: str) -> list[int]:
    """Graphcore's keys are free, so a config is known by its anchor, its `<<` or a repeated key."""
    depths, seen = [], set[str | None]()
    for at, line in enumerate(lines):
        after = lines[at + 1] if at + 1 < len(lines) else None
        is_opener = not (line.value or line.is_item or line.continued_on)
        if not is_opener or after is None or after.is_item:
            if not at or (line.is_item and line.key) or (not line.is_item and line.key in seen):
                raise unsettled(source, line, "fits nowhere")
            seen.add(line.key)
            depths.append(1)
        elif (not at or depths[-1]) and (not at or line.has_anchor or after.key in ("<<", *seen)):
            seen = set()
            depths.append(0)
        else:
            raise unsettled(source, line, "may be a config or a part of one")
    return depths


def indented(text: str, lines: list[Line], depths: list[int]) -> str:
    rows = text.split("\n")
    for line, depth in zip(lines, depths, strict=True):
        rows[line.number - 1] = "  " * depth + re.sub(r"^-[ \t]+", "- ", rows[line.number - 1])
        for number in line.continued_on:
            rows[number - 1] = "  " * (depth + 2) + rows[number - 1]
    return "\n".join(rows)


def unsettled(source: str, line: Line, problem: str) -> UserError:
    return UserError(
        f"{source}:{line.number}: the file has lost its indentation, as text from a web page does, and "
        f"'{line.key or line.value[:40]}' {problem}. Indent the file, or download the raw one."
    )


def _still_open(value: str) -> str:
    """The brackets and the quote that a value leaves for its next lines to close."""
    if not value.startswith(_OPENERS):
        return ""
    brackets = ""
    for token in _FLOW_TOKEN.finditer(value):
        if token[1] == "" or token[2] == "":
            return brackets + token[0][0]
        brackets = (
            brackets + token[0] if token[0] in "[{" else brackets[:-1] if token[0] in "]}" else brackets
        )
        if not brackets:
            break
    return brackets


def _opens_mapping(line: Line, outline: Outline) -> bool:
    return not line.value and isinstance(outline.get(line.key or "", outline.get(ANY)), dict)


def _better(old: _Reading | None, new: _Reading) -> _Reading:
    if old is None or new.cost < old.cost:
        return new
    if new.cost > old.cost or old.rival:
        return old
    return old._replace(rival=new.depths if new.depths != old.depths else new.rival)


def _closing_cost(closed: tuple[_Open, ...], shapes: dict[int, Any]) -> int | None:
    for section in closed:
        shape = shapes[section.shape_id]
        needs = shape.get(NEEDS, ()) if isinstance(shape, dict) else ()
        if any(section.seen.isdisjoint(need.split("|")) for need in needs):
            return None
    return sum(_EMPTY_SECTION_COST for section in closed if not section.seen)


def _steps(
    stack: tuple[_Open, ...], line: Line, shapes: dict[int, Any]
) -> Iterator[tuple[int, int, tuple[_Open, ...]]]:
    """Each place where the line could go: its depth, its cost, and what is open after it."""
    for depth, section in enumerate(stack):
        shape, closing = shapes[section.shape_id], _closing_cost(stack[depth + 1 :], shapes)
        if closing is None or isinstance(shape, list) != line.is_item:
            continue
        outer = stack[:depth]
        if line.is_item:
            outer, shape = (*outer, section._replace(seen=frozenset("-"))), shape[0]
            if line.key is None and (shape is None or line.value[:1] in ("{", "*")):
                yield depth, closing, outer
            if shape is None:
                continue
            shapes[id(shape)], section = shape, _Open(id(shape))
            if line.key is None and not line.value:
                yield depth, closing, (*outer, section)
        for cost, opened in _with_key(section, line, shapes):
            yield depth, closing + cost, (*outer, *opened)


def _with_key(section: _Open, line: Line, shapes: dict[int, Any]) -> Iterator[tuple[int, tuple[_Open, ...]]]:
    shape, key = shapes[section.shape_id], line.key
    if key is None or key in section.seen or key in (ANY, NEEDS):
        return
    grown = section._replace(seen=section.seen | {key})
    if key == "<<" or (ANY in shape and key not in shape and "." in key and line.value):
        yield int(key != "<<"), (grown,)
    elif key in shape or ANY in shape:
        cost, held = (0, shape[key]) if key in shape else (_FREE_KEY_COST, shape[ANY])
        for option in held if isinstance(held, tuple) else [held]:
            if line.value or line.continued_on:
                if option is None or option == [None] or line.value[:1] in ("", "{", "[", "*"):
                    yield cost, (grown,)
            elif option is not None:
                shapes[id(option)] = option
                yield cost, (grown, _Open(id(option)))
            elif key in shape:  # a free name with no value more likely had keys under it
                yield cost + _EMPTY_SECTION_COST, (grown,)
