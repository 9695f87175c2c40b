"""Turns the words of a script into text: quotes, variables, defaults, arithmetic and word splitting."""

import ast
import fnmatch
import glob
import operator
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tree_sitter import Node

from runyard.spec.dialects.shell.syntax import Source, Span, statements
from runyard.spec.dialects.shell.variables import (
    ARGUMENTS,
    CannotFollow,
    Field,
    Unknown,
    Variables,
    Word,
    known,
)

_LONGEST_VALUE = 1 << 17  # the most that Linux passes as one argument
_PARAMETER = re.compile(
    r"\$\{(?P<length>#(?=[\w@]))?(?P<name>\w+|[@*#])(?:\[(?P<index>[@*]|\d{1,9})\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|//?|(?=\}\Z))",
    re.ASCII,
)
_NESTING = {"concatenation", "command_name", "word", "number", "string_content", "regex", "extglob_pattern"}
_ARITHMETIC: dict[type[ast.AST], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1),  # towards zero, as in C
    ast.Mod: lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
}


@dataclass(frozen=True)
class _Piece:
    """`bare` was written without quotes, `loose` came from an unquoted expansion, `gap` parts two items."""

    text: str
    kind: Literal["quoted", "bare", "loose", "gap"]
    line: int | None


@dataclass(frozen=True)
class Expander:
    source: Source
    variables: Variables

    def fields(self, spans: list[Span]) -> list[Field]:
        """The arguments that the words become. Globs are left for runyard to match."""
        fields: list[Field] = []
        for span in spans:
            try:
                fields += self._split(self._word(span), span[0])
            except CannotFollow as error:
                fields.append(error.unknown)
        return fields

    def joined(self, span: Span) -> Field:
        """One word that is not split, as on the right of an assignment."""
        try:
            pieces = self._word(span)
        except CannotFollow as error:
            return error.unknown
        return Word(_join(pieces), self.source.line(span[0]))

    def matches(self, text: str, pattern: Span) -> bool:
        return fnmatch.fnmatchcase(text, self._pattern(self._word(pattern), pattern[0]))

    def _word(self, span: Span) -> list[_Piece]:
        pieces = self._range(span, span[0].start_byte, span[-1].end_byte, span[0], quoted=False)
        if sum(len(piece.text) + 1 for piece in pieces) > _LONGEST_VALUE:
            raise self._cannot(span[0], "is too long")
        return pieces

    def _range(self, nodes: list[Node], start: int, end: int, owner: Node, quoted: bool) -> list[_Piece]:
        """What lies between the quotes and expansions is taken from the source, which loses no spaces."""
        pieces: list[_Piece] = []
        for node in _active(nodes):
            if start <= node.start_byte and node.end_byte <= end:
                pieces += self._literal(self.source.between(start, node.start_byte), owner, quoted)
                pieces += self._expand(node, quoted)
                start = node.end_byte
        pieces += self._literal(self.source.between(start, end), owner, quoted)
        if pieces and pieces[0].kind == "bare" and re.match(r"~(/|$)", pieces[0].text):
            home = self._items("HOME", owner) or [Word("~")]
            pieces[:1] = [
                _Piece(home[0].text, "quoted", pieces[0].line),
                replace(pieces[0], text=pieces[0].text[1:]),
            ]
        return pieces

    def _literal(self, text: str, owner: Node, quoted: bool) -> Iterator[_Piece]:
        line = self.source.line(owner)
        for index, part in enumerate(re.split(r'\\([$`"\\\n])' if quoted else r"(?s)\\(.)", text)):
            if index % 2:
                if part != "\n":
                    yield _Piece(part, "quoted", line)
            elif re.search(r"\$[\w{(@*#?$!-]|`", part) or (not quoted and re.search("['\"]", part)):
                raise self._cannot(owner)  # the grammar took an expansion for plain text
            elif part:
                yield _Piece(part, "quoted" if quoted else "bare", line)

    def _expand(self, node: Node, quoted: bool) -> list[_Piece]:
        text, line = self.source.text(node), self.source.line(node)
        lead = text[
            : len(text) - len(text.lstrip())
        ]  # within quotes, the grammar attaches spaces to what follows
        text = text.lstrip()
        pieces = [_Piece(lead.replace("\\\n", ""), "quoted", line)] if quoted and lead else []
        if node.type == "string":
            inner = self._range(node.children, node.start_byte + len(lead) + 1, node.end_byte - 1, node, True)
            vanishes = re.fullmatch(r'"\$(@|\{@\}|\{\w+\[@\]\})"', text)
            return pieces + (inner if inner or vanishes else [_Piece("", "quoted", line)])
        if node.type == "raw_string" and not quoted:
            return [_Piece(text[1:-1], "quoted", line)]
        if node.type == "simple_expansion" and (name := re.match(r"\$(\d|\w+|.)", text, re.ASCII)):
            rest = self._literal(text[name.end() :], node, quoted)  # `$1x` is `$1` and then `x`
            return [*pieces, *self._parameter(name[1], None, node, quoted), *rest]
        if node.type == "expansion":
            return pieces + self._braces(node, text, node.start_byte + len(lead), quoted)
        if node.type == "arithmetic_expansion" and text.startswith("$(("):
            return pieces + _inserted(
                [Word(str(self._arithmetic(node, node.start_byte + len(lead))), line)], quoted
            )
        if node.type == "command_substitution":
            return pieces + _inserted([Word(self._output(node), line)], quoted)
        raise self._cannot(node)

    def _items(self, name: str, node: Node, index: str | None = None) -> list[Word]:
        line = self.source.line(node)
        if name == "#":
            return [Word(str(len(self._items(ARGUMENTS, node))), line)]
        if name.isdigit() and len(name) > 9:
            raise self._cannot(node)
        items = self.variables.get(ARGUMENTS if name == "*" else name, line)
        if name not in "@*" and index not in ("@", "*"):
            items = items[: int(index or 0) + 1]
            items = tuple(map(known, items))[int(index or 0) :]  # an unknown item may be several
        return [known(item) for item in items]

    def _parameter(self, name: str, index: str | None, node: Node, quoted: bool) -> list[_Piece]:
        items = self._items(name, node, index)
        if quoted and "*" in (name, index):
            self._require_plain_splitting(node)
            items = [Word(" ".join(item.text for item in items), self.source.line(node))]
        return _inserted(items, quoted)

    def _braces(self, node: Node, text: str, start: int, quoted: bool) -> list[_Piece]:
        if not (match := _PARAMETER.match(text)):
            raise self._cannot(node)
        name, index, action, line = match["name"], match["index"], match["operator"], self.source.line(node)
        items, is_list = self._items(name, node, index), bool({name, index} & {"@", "*"})
        value = " ".join(item.text for item in items)
        if match["length"]:
            return _inserted([Word(str(len(items if is_list else value)), line)], quoted)

        def operand(quoted: bool) -> list[_Piece]:
            return self._range(node.children, start + match.end(), node.end_byte - 1, node, quoted)

        if action[:1] in ("#", "%", "/"):
            if is_list:
                raise self._cannot(node)
            return _inserted([Word(self._edited(value, action, operand(False), node), line)], quoted)
        is_set = bool(value if action.startswith(":") else items)
        if action.endswith("+") and not is_set:
            return []
        if not action or (is_set and not action.endswith("+")):
            return self._parameter(name, index, node, quoted)
        if action.endswith("?"):
            unknown = Unknown(line, f"the script needs ${name}, which is not set")
            self.variables.assign(name, unknown)
            raise CannotFollow(unknown)
        try:
            pieces = operand(quoted)
        except CannotFollow as error:
            if action.endswith("="):
                self.variables.assign(name, error.unknown)
            raise
        if action.endswith("="):
            self.variables.assign(name, (Word(_join(pieces), line),))
            return self._parameter(name, index, node, quoted)
        return [replace(piece, kind="loose") if piece.kind == "bare" else piece for piece in pieces]

    def _edited(self, value: str, action: str, operand: list[_Piece], node: Node) -> str:
        """`${a#b}`, `${a%b}`, and `${a/b/c}` where b is plain text."""
        if action.startswith("/"):
            old, _, new = _join(operand).partition("/")
            has_own_slash = any("/" in piece.text for piece in operand if piece.kind != "bare")
            if has_own_slash or not old or old[0] in "#%" or glob.has_magic(old) or "&" in new:
                raise self._cannot(node)
            if value.count(old) * len(new) > _LONGEST_VALUE:
                raise self._cannot(node, "is too long")
            return value.replace(old, new, -1 if action == "//" else 1)
        pattern = self._pattern(operand, node)
        sizes = range(len(value) + 1)
        for size in sizes if len(action) == 1 else reversed(sizes):
            cut = size if action[0] == "#" else len(value) - size
            removed, kept = (value[:cut], value[cut:]) if action[0] == "#" else (value[cut:], value[:cut])
            if fnmatch.fnmatchcase(removed, pattern):
                return kept
        return value

    def _pattern(self, pieces: list[_Piece], node: Node) -> str:
        if any(re.search(r"[(\\]|\[[:^]", piece.text) for piece in pieces if piece.kind != "quoted"):
            raise self._cannot(node)  # fnmatch reads these differently
        return "".join(glob.escape(piece.text) if piece.kind == "quoted" else piece.text for piece in pieces)

    def _arithmetic(self, node: Node, start: int) -> int:
        def value(part: ast.expr) -> int:
            if isinstance(part, ast.Constant) and type(part.value) is int:
                return part.value
            if isinstance(part, ast.Name):
                return int("".join(item.text for item in self._items(part.id, node)) or "0", 0)
            if isinstance(part, ast.UnaryOp) and isinstance(part.op, ast.USub):
                return -value(part.operand)
            if isinstance(part, ast.BinOp) and type(part.op) in _ARITHMETIC:
                result = _ARITHMETIC[type(part.op)](value(part.left), value(part.right))
                if abs(result) < 2**63:
                    return result
            raise ValueError

        text = _join(self._range(node.children, start + 3, node.end_byte - 2, node, quoted=True)).strip()
        try:
            if len(text) > 1000 or not re.fullmatch(r"[\w\s()*/%+-]+", text) or "--" in text:
                raise ValueError
            return value(ast.parse(text, mode="eval").body)
        except (ValueError, SyntaxError, ZeroDivisionError):
            raise self._cannot(node) from None

    def _output(self, node: Node) -> str:
        """What `$(...)` prints, for the commands that only rearrange a path."""
        inner = statements(node.children)
        if len(inner) == 1 and inner[0].type == "command":
            match [known(field).text for field in self.fields(self.source.spans(inner[0].children))]:
                case ["pwd"]:
                    return "".join(item.text for item in self._items("PWD", node))
                case ["dirname", path] if path.strip("/"):
                    return posixpath.dirname(path.rstrip("/")) or "."
                case ["basename", path] if path.strip("/"):
                    return posixpath.basename(path.rstrip("/"))
        raise self._cannot(node, "would have to be run")

    def _split(self, pieces: list[_Piece], node: Node) -> list[Word]:
        if re.search(
            r"\{[^{}]*(,|\.\.)[^{}]*\}", "".join(p.text if p.kind == "bare" else "_" for p in pieces)
        ):
            raise self._cannot(node)
        words: list[Word] = []
        is_open = False
        for piece in pieces:
            chunks = [piece.text]
            if piece.kind == "loose":
                self._require_plain_splitting(node)
                chunks = re.split(r"[ \t\n]+", piece.text)
            for index, chunk in enumerate(chunks):
                is_open = is_open and not index and piece.kind != "gap"
                if is_open:
                    words[-1] = Word(words[-1].text + chunk, words[-1].line)
                elif piece.kind == "quoted" or (chunk and piece.kind != "gap"):
                    words.append(Word(chunk, piece.line))
                    is_open = True
        return words

    def _require_plain_splitting(self, node: Node) -> None:
        if self.variables.values.get("IFS", ()) not in ((), self.variables.others):
            raise self._cannot(node, "is split by an IFS of the script's own")

    def _cannot(self, node: Node, why: str = "is a form that runyard does not follow") -> CannotFollow:
        text = " ".join(self.source.text(node).split())
        return CannotFollow(Unknown(self.source.line(node), f"`{text[:60]}{'...' * (len(text) > 60)}` {why}"))


def _active(nodes: list[Node]) -> Iterator[Node]:
    """The quotes and expansions among some nodes."""
    for node in nodes:
        if node.type in _NESTING or node.type.endswith("_expression"):
            yield from _active(node.children)
        elif node.is_named and node.type not in ("variable_name", "test_operator"):
            yield node


def _inserted(items: list[Word], quoted: bool) -> list[_Piece]:
    pieces = []
    for item in items:
        pieces += [_Piece(" ", "gap", None), _Piece(item.text, "quoted" if quoted else "loose", item.line)]
    return pieces[1:]


def _join(pieces: list[_Piece]) -> str:
    return "".join(piece.text for piece in pieces)
