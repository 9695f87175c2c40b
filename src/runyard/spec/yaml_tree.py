"""YAML as plain trees that remember each entry's line and each number's spelling, within fixed limits."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from runyard.base.errors import UserError
from runyard.spec.values import Spelled, as_text, parse_scalar

MAX_DEPTH = 100
MAX_EXPANDED_SIZE = 20_000_000  # once aliases are followed: characters, plus _NODE_SIZE a value
_NODE_SIZE = 10
_MAX_INCLUDE_DEPTH = 10
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep"

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CORE_TAG = "tag:yaml.org,2002:"
_MERGE = object()
_NO_KEY = object()
_OLD_BOOLEANS = {
    spelling: meaning
    for word, meaning in (("yes", True), ("on", True), ("no", False), ("off", False))
    for spelling in (word, word.title(), word.upper())
}

Include = Callable[[str, str], tuple[str, str]]
"""From a name after `!include` and the file that holds it, to the named file's text and path."""


class LinedDict(dict[str, Any]):
    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


class LinedList(list[Any]):
    def __init__(self) -> None:
        self.lines: list[int] = []


@dataclass(slots=True)
class _Node:
    value: Any
    line: int
    size: int = _NODE_SIZE
    depth: int = 0
    anchor: str | None = None
    # Only while a mapping is open:
    key: Any = _NO_KEY
    key_line: int = 0
    own_keys: set[str] | None = None


def load_yaml(
    text: str,
    source: str,
    *,
    duplicates: list[str] | None = None,
    old_booleans: bool = False,
    include: Include | None = None,
) -> Any:
    """The one document in `text`. Keys are text, and scalars are read by `parse_scalar`.

    A repeated key is an error, unless `duplicates` is a list: then the last wins and the list says so.
    With `old_booleans`, an unquoted `yes`, `no`, `on` or `off` is a boolean, as in YAML 1.1.
    """
    builder = _Builder(source, duplicates, old_booleans, include)
    builder.read(text, source)
    return builder.document.value if builder.document else None


def _line_of(event: Any) -> int:
    return event.start_mark.line + 1


def places_of(tree: Any, source: str, prefix: str = "") -> dict[str, str]:
    """`file:line` for each dotted key of a loaded tree. Lists of scalars count as one value."""
    places = {}
    if isinstance(tree, LinedDict):
        for key, value in tree.items():
            places[f"{prefix}{key}"] = f"{source}:{tree.lines[key]}"
            places.update(places_of(value, source, f"{prefix}{key}."))
    return places


class _Builder:
    def __init__(
        self, source: str, duplicates: list[str] | None, old_booleans: bool, include: Include | None
    ) -> None:
        self.document: _Node | None = None
        self._source = source
        self._duplicates = duplicates
        self._open: list[_Node] = []
        self._anchors: dict[str, _Node] = {}
        self._size = 0
        self._old_booleans = old_booleans
        self._include = include
        self._reading: list[str] = []

    def read(self, text: str, source: str, included_at: int | None = None) -> None:
        """What an included file holds counts as written on the line of its `!include`."""
        self._reading.append(source)
        try:
            for event in yaml.parse(text, Loader=_Loader):
                self._take(event, included_at or _line_of(event))
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            if "nesting depth" in (error.problem or ""):  # some builds of libyaml look ahead and see it first
                raise self._error(included_at or line, _TOO_DEEP) from None
            start = error.context_mark.line + 1 if error.context_mark else line
            context = f" ({error.context}, from line {start})" if error.context else ""
            hint = "; text that starts with * or & needs quotes" if re.search("alias|anchor", context) else ""
            raise UserError(
                f"{source}:{line}: this is not valid YAML: {error.problem}{context}{hint}."
            ) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, max(0, text.find(chr(max(0, int(error.character)))))) + 1
            raise UserError(f"{source}:{line}: this is not valid YAML: {error.reason}.") from None
        except (yaml.YAMLError, UnicodeError) as error:
            raise UserError(f"{source}: this is not valid YAML: {str(error).splitlines()[0]}.") from None
        self._reading.pop()

    def _take(self, event: Any, line: int) -> None:
        if isinstance(event, yaml.ScalarEvent) and event.tag == "!include" and self._include and self._open:
            self._take_file(event, line, *self._include(event.value, self._reading[-1]))
        elif isinstance(event, yaml.ScalarEvent):
            size = _NODE_SIZE + len(event.value)
            self._grow(size, line)
            self._finish(_Node(self._scalar(event, line), line, size, anchor=event.anchor))
        elif isinstance(event, yaml.AliasEvent):
            if (target := self._anchors.get(event.anchor or "")) is None:
                problem = f"the alias *{event.anchor} does not refer to an earlier, complete anchor"
                raise self._error(line, f"{problem}; text that starts with * needs quotes")
            self._grow(target.size, line)
            self._check_depth(target.depth, line)
            self._finish(_Node(target.value, line, target.size, target.depth))
        elif isinstance(event, yaml.CollectionStartEvent):
            if event.tag not in (None, "!", f"{_CORE_TAG}map", f"{_CORE_TAG}seq"):
                raise self._error(line, f"the tag {event.tag} is not supported")
            self._grow(_NODE_SIZE, line)
            self._check_depth(1, line)
            container = LinedDict() if isinstance(event, yaml.MappingStartEvent) else LinedList()
            self._open.append(_Node(container, line, depth=1, anchor=event.anchor, own_keys=set()))
        elif isinstance(event, yaml.CollectionEndEvent):
            self._finish(self._open.pop())

    def _take_file(self, event: Any, line: int, text: str, source: str) -> None:
        if source in self._reading or len(self._reading) > _MAX_INCLUDE_DEPTH:
            raise self._error(line, f"{event.value} includes itself, or files are included too deeply")
        self._grow(len(text) + 10_000, line)  # opening a file costs more than its size
        holder = _Node(LinedList(), line)
        self._open.append(holder)
        self.read(text, source, line)
        self._open.pop()
        if len(holder.value) != 1:
            raise self._error(line, f"{source} must hold one YAML document")
        self._finish(_Node(holder.value[0], line, holder.size, holder.depth, event.anchor))

    def _scalar(self, event: Any, line: int) -> Any:
        if event.tag in (f"{_CORE_TAG}str", "!") or (event.tag is None and event.style):
            return event.value
        if event.tag not in (None, *(_CORE_TAG + kind for kind in ("int", "float", "bool", "null"))):
            raise self._error(line, f"the tag {event.tag} is not supported")
        if event.value == "<<" and self._expects_key():
            return _MERGE
        if self._old_booleans and event.value in _OLD_BOOLEANS:
            return Spelled(_OLD_BOOLEANS[event.value], event.value)
        return parse_scalar(event.value) if event.value else None

    def _expects_key(self) -> bool:
        return bool(self._open) and isinstance(self._open[-1].value, dict) and self._open[-1].key is _NO_KEY

    def _finish(self, node: _Node) -> None:
        if node.anchor and node.value is not _MERGE:
            self._anchors[node.anchor] = node
        if not self._open:
            if node.value is not None:
                if self.document is not None:
                    raise self._error(
                        node.line, "a second YAML document starts here; a job file can hold only one"
                    )
                self.document = node
            return
        parent = self._open[-1]
        parent.size += node.size
        parent.depth = max(parent.depth, node.depth + 1)
        if isinstance(parent.value, LinedList):
            parent.value.append(node.value)
            parent.value.lines.append(node.line)
        elif parent.key is not _NO_KEY:
            (self._merge if parent.key is _MERGE else self._set)(parent, node)
            parent.key = _NO_KEY
        elif isinstance(node.value, dict | list):
            raise self._error(node.line, "a key must be text; if this is a value in braces, put it in quotes")
        else:
            parent.key = _MERGE if node.value is _MERGE else as_text(node.value)
            parent.key_line = node.line

    def _set(self, mapping: _Node, node: _Node) -> None:
        assert mapping.own_keys is not None
        key = mapping.key
        if key in mapping.own_keys:
            problem = f"'{key}' is already set on line {mapping.value.lines[key]}"
            if self._duplicates is None:
                raise self._error(mapping.key_line, problem)
            self._duplicates.append(f"{self._source}:{mapping.key_line}: {problem}; the last one counts.")
        mapping.own_keys.add(key)
        mapping.value[key] = node.value
        mapping.value.lines[key] = mapping.key_line

    def _merge(self, mapping: _Node, node: _Node) -> None:
        """YAML's `<<`: shallow, and both own keys and earlier entries win."""
        for base in node.value if isinstance(node.value, list) else [node.value]:
            if not isinstance(base, LinedDict):
                raise self._error(node.line, "<< takes a mapping or a list of mappings")
            for key in [key for key in base if key not in mapping.value]:
                mapping.value[key] = base[key]
                mapping.value.lines[key] = base.lines[key]

    def _grow(self, size: int, line: int) -> None:
        self._size += size
        if self._size > MAX_EXPANDED_SIZE:
            raise self._error(
                line, "with aliases expanded, the file is over the limit of 20 MB or 2 million values"
            )

    def _check_depth(self, added: int, line: int) -> None:
        if len(self._open) + added > MAX_DEPTH:
            raise self._error(line, _TOO_DEEP)

    def _error(self, line: int, problem: str) -> UserError:
        return UserError(f"{self._source}:{line}: {problem}.")


def parse_flow(text: str) -> Any:
    """A list or mapping written on one line, or None if `text` is not one."""
    if text[:1] + text[-1:] in ("[]", "{}"):
        with contextlib.suppress(UserError):
            return load_yaml(text, "")
    return None
