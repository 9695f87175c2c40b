"""A shell text as a tree, and edits to it.

The grammar nests redirections, pipes and lists unlike the shell, so these functions go by their operators.
"""

import os
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

CHAINS = ("list", "pipeline", "redirected_statement", "negated_command")
PLACE = "_runyard_at"  # see shell_places.py
_QUESTION = re.compile(
    rb"[\[!]|\(\(|(?:test|[ef]?grep|pgrep|which|type|command -v|%b)(?![\w./-])" % PLACE.encode()
)
# The grammar takes what follows for the words of a program called `time`.
_TIME = re.compile(rb"(?<![^\s;&|(])time[ \t]+(?=(?:for|while|until|if|case|\{)\s|\()")


class ShellText:
    def __init__(self, text: str) -> None:
        import tree_sitter_bash
        from tree_sitter import Language, Parser

        self.source = os.fsencode(text)
        self._timed = {found.end(): found.start() for found in _TIME.finditer(self.source)}
        untimed = _TIME.sub(lambda found: b" " * len(found[0]), self.source)
        self.root = Parser(Language(tree_sitter_bash.language())).parse(untimed).root_node
        self.edits: list[tuple[int, int, str]] = []
        self.nodes = [] if self.root.has_error else [self.root]  # parents first
        for node in self.nodes:
            self.nodes.extend(node.children)

    def edited(self) -> str:
        parts, done = [], 0
        for start, end, text in sorted(self.edits, key=lambda edit: edit[:2]):
            if start == end:  # `time` stays with its command
                start = end = self._timed.get(start, start)
            parts += [os.fsdecode(self.source[done:start]), text]
            done = max(done, end)
        return "".join([*parts, os.fsdecode(self.source[done:])])

    def insert(self, at: int, text: str) -> None:
        self.edits.append((at, at, text))

    def text_of(self, node: "Node") -> str:
        return os.fsdecode(self.source[node.start_byte : node.end_byte])

    def words(self, node: "Node") -> list[str]:
        return list(map(self.text_of, word_nodes(node)))

    def asks(self, start: int) -> bool:
        """Whether the command that starts there only asks a question, as `[ -f x ]` does."""
        return _QUESTION.match(self.source, start) is not None

    def ending(self, chain: "Node") -> str:
        """What separates the chain from a command that is added after it."""
        return "\n" if b"<<" in self.source[chain.start_byte : chain.end_byte] else "; "


def word_nodes(node: "Node") -> list["Node"]:
    if node.type != "command":
        return []
    return [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]


def operators(node: "Node", kinds: tuple[str, ...] = ("&&", "||")) -> list["Node"]:
    if node.type in kinds:
        return [node]
    is_chain = node.type in (*CHAINS, "heredoc_redirect")
    return [operator for child in node.children for operator in operators(child, kinds)] if is_chain else []


def stage_before(operator: "Node") -> "Node":
    """The simple or compound command to the left of an operator or a redirection."""
    node = operator
    if operator.prev_sibling is None or (operator.parent and operator.parent.type == "heredoc_redirect"):
        while node.type != "redirected_statement" and node.parent is not None:  # as in `cat <<END | wc`
            node = node.parent
    elif operator.parent and operator.parent.type == "redirected_statement":
        node = operator.parent
    else:
        node = operator.prev_sibling
    while node.type in CHAINS:
        node = node.children[0 if node.type == "redirected_statement" else -1]
    return node
