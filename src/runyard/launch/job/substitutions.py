"""Moves each `$(...)` into an assignment before its command, the one place where `set -e` sees it fail.

So `rm -r $(false)/out` never runs, and the shell's own rules say where a failure is allowed.
"""

import os
import re
from typing import TYPE_CHECKING

from runyard.launch.job.shell_syntax import CHAINS, ShellText, operators, stage_before

if TYPE_CHECKING:
    from tree_sitter import Node

# `<(...)` runs beside its command, so it cannot move. This tells the main shell of its failure.
TELL = "_runyard_tell"

_ASSIGNMENTS = ("variable_assignment", "variable_assignments")
_COMMANDS = ("command", "declaration_command", "unset_command", "for_statement", "case_statement")
_REDIRECTIONS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_PARTS = (
    *("command_name", "concatenation", "string", "array", "heredoc_body", "subscript"),
    *("arithmetic_expansion", "parenthesized_expression", *_ASSIGNMENTS, *_REDIRECTIONS),
)
_STATUS = ("$?", "${?}")
_ARITHMETIC = ("+", "-", "*", "/", "%")  # the operators that always evaluate both sides


def with_substitutions_first(text: str) -> str:
    return _Mover(text).result() if re.search(r"[$<>]\(|`", text) else text


class _Mover(ShellText):
    def result(self) -> str:
        by_command: dict[Node, list[Node]] = {}
        for node in filter(self._can_move, self.nodes):
            if (command := _command_of(node)) is not None and command.type != "test_command":
                by_command.setdefault(command, []).append(node)
        moved: list[Node] = []
        for command in sorted(by_command, key=lambda node: node.start_byte):
            if not any(node.start_byte <= command.start_byte < node.end_byte for node in moved):
                moved += self._move(command, sorted(by_command[command], key=lambda node: node.start_byte))
        for opener in (node for node in self.nodes if node.type in ("<(", ">(")):
            reader = _command_of(opener.parent or opener)
            is_moved = any(node.start_byte <= opener.start_byte < node.end_byte for node in moved)
            is_filter = opener.type == ">(" and self.asks((opener.next_sibling or opener).start_byte)
            if reader is not None and not (is_moved or is_filter or may_fail(reader)):
                self.insert(opener.end_byte, f"trap 'exit 0' PIPE; trap {TELL} EXIT; ")
        return self.edited()

    def _can_move(self, node: "Node") -> bool:
        """`$?` goes along, since the assignments change it, and so does all of `${x:-$(...)}`."""
        text = self.text_of(node)
        if node.type == "expansion" and "$(" in text:
            return "@" not in text and (_is_quoted(node) or not re.search(r"""["'\\]""", text))
        return node.type == "command_substitution" or (node.is_named and text.lstrip() in _STATUS)

    def _move(self, command: "Node", parts: list["Node"]) -> list["Node"]:
        chain = _chain_of(command)
        joints = operators(chain, ("&&", "||", "|", "|&"))
        later = [joint for joint in joints if joint.start_byte >= command.end_byte]
        is_before_and = any(joint.type == "&&" for joint in later)
        if may_fail(command):
            return []
        if (is_before_and and self.asks(command.start_byte)) or "PIPESTATUS" in self.text_of(command):
            return []
        parts = self._unchecked(command, parts)
        if all(self.text_of(part).lstrip() in _STATUS for part in parts):
            return []
        is_first = not any(joint.start_byte < command.start_byte for joint in joints)
        assignments = waiting = ""
        for part in parts:
            name = f"_runyard_{part.start_byte}"
            waiting += f"{name}={self._checked(part)} "
            if self.text_of(part).lstrip() not in _STATUS or part == parts[-1]:  # else the next sees it too
                assignments += f"{waiting}; "
                waiting = ""
            spaces = re.split(r"\S", self.text_of(part))[0]  # which the grammar counts as its own
            self.edits.append((part.start_byte, part.end_byte, f"{spaces}${{{name}}}"))
        if is_first:  # without braces, `$!` is still the command's own process
            self.insert(command.start_byte, assignments)
        else:
            self.insert(command.start_byte, f"{{ {assignments}")
            end, ending = (later[0].start_byte, "; ") if later else (chain.end_byte, self.ending(chain))
            self.insert(end, f"{ending}}} ")
        return parts

    def _unchecked(self, command: "Node", parts: list["Node"]) -> list["Node"]:
        """Without the one that gives the command its status, and any that needs an assignment before it."""
        is_alone = len(command.children) == 1 and self.text_of(command) == self.text_of(parts[0])
        if command.type in _ASSIGNMENTS or is_alone:
            parts = parts[:-1]
        assigned = [child for child in command.children if child.type == "variable_assignment"]

        def needs_one(part: "Node") -> bool:
            names = (
                self.text_of(one).partition("=")[0] for one in assigned if one.end_byte < part.start_byte
            )
            return any(re.search(rf"\b{re.escape(name)}\b", self.text_of(part)) for name in names)

        return [part for part in parts if command.type == "declaration_command" or not needs_one(part)]

    def _checked(self, part: "Node") -> str:
        """With its own substitutions moved. In `$([ -f x ] && echo --resume)`, a no is no failure."""
        text = self.text_of(part).lstrip()
        if part.type == "command_substitution" and part.named_children:
            last = part.named_children[-1]
            if {joint.type for joint in operators(last)} == {"&&"} and self.asks(last.start_byte):
                start = os.fsdecode(self.source[part.start_byte : last.end_byte]).lstrip()
                text = f"{start}{self.ending(last)}:{text[len(start) :]}"
            if text.startswith("$("):
                text = f"$({with_substitutions_first(text[2:-1])})"
        return f'"{text}"' if _is_quoted(part) else text


def _is_quoted(node: "Node") -> bool:
    return node.parent is not None and node.parent.type in ("string", "heredoc_body")


def _command_of(part: "Node") -> "Node | None":
    """The command in whose words or redirections it stands, if it is evaluated whenever that is."""
    node = part
    while (parent := node.parent) is not None:
        if parent.type in _COMMANDS:
            return parent
        if parent.type == "redirected_statement" and node.type in _REDIRECTIONS:
            command = stage_before(node)
            return None if command.type in (*_REDIRECTIONS, "function_definition") else command
        is_sum = parent.type == "binary_expression" and parent.children[1].type in _ARITHMETIC
        if parent.type not in _PARTS and not is_sum:
            return node if node.type in _ASSIGNMENTS and parent.type != "c_style_for_statement" else None
        node = parent
    return None


def _chain_of(node: "Node") -> "Node":
    while node.parent is not None and node.parent.type in (*CHAINS, "heredoc_redirect"):
        node = node.parent
    return node


def may_fail(command: "Node") -> bool:
    """Whether it comes before `||`, or after `if`, `elif`, `while`, `until` or `!`."""
    node, chain = command, _chain_of(command)
    if any(joint.start_byte >= command.end_byte for joint in operators(chain, ("||",))):
        return True
    while node != chain and node.parent is not None:
        node = node.parent
        if node.type == "negated_command":
            return True
    siblings = chain.parent.children if chain.parent else []
    return any(one.type in ("then", "do_group") and one.start_byte > chain.start_byte for one in siblings)
