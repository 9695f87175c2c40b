"""Quotes a value for the exact place in a command where it is inserted."""

import contextlib
import os
import re
import shlex
from typing import NamedTuple

from runyard.base.errors import UserError

_SHELLS = re.compile(r"(?:ba|da|a|k|z)?sh")
# Other interpreters, each with the options after which it takes code.
_INTERPRETERS = {
    r"i?python[\d.]*|pypy[\d.]*": r"-[bBdEiIOPqsSuv]*c",
    r"fish|t?csh": r"-[a-z]*c",
    r"perl|ruby": r"-[a-z]*[eE]",
    r"node": r"-[ep]|--eval|--print",
    r"R|Rscript|julia": r"-[eE]|--eval",
}
_WRAPPERS = re.compile(
    r"env|exec|nice|ionice|nohup|setsid|time|timeout|stdbuf|taskset|numactl|xvfb-run|flock|sudo|srun|mpirun"
    r"|xargs|find|command|chrt|unbuffer"
    r"|mpiexec|apptainer|singularity|docker|podman|conda|mamba|micromamba|uv|poetry|pipenv|pixi"
    r"|if|then|elif|else|while|until|do|[!{]|\w+=.*",
    re.DOTALL,
)
_TAKES_A_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|--rcfile|--init-file")
_INERT = re.compile(r"[\w %+=:,./\[\]-]*")  # in any language, it ends no string and calls nothing
_HARMLESS = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_HEREDOC = re.compile(r"<<-?[ \t]*(['\"\\]?)([\w.-]+)['\"]?")
_OPENERS = {"$((": "))", "$(": ")", "${": "}", "`": "`"}
_UNQUOTED_OPENERS = {**_OPENERS, "$'": "'", "((": "))", "(": ")", "'": "'", '"': '"'}
_CLOSERS = {**_UNQUOTED_OPENERS, "#": "\n"}
_UNQUOTED = ("", "$(", "(")


class _Place(NamedTuple):
    """Where a shell line has got to."""

    context: str  # the innermost quote or bracket that is still open
    command: str = ""  # the simple command so far, or the one that reads the here-document
    heredoc: re.Match[str] | None = None


def find_shell_text(words: list[str]) -> tuple[str, int] | None:
    """If the words give a shell its text with `-c`: the shell's name, and which word is the text."""
    found = _find_code(words)
    return found if found and _SHELLS.fullmatch(found[0]) else None


def quote_in_word(before: list[str], prefix: str, value: str) -> str:
    """What to write after `prefix`, in the argument that follows `before`, for `value` to stay text."""
    found = _find_code([*before, prefix])
    return _quote_in_code(found[0], prefix, value) if found and found[1] == len(before) else value


def quote_in_line(prefix: str, value: str) -> str:
    """Like `quote_after`, and also for an interpreter to which the line passes the value as code."""
    if _HARMLESS.fullmatch(value):
        return value
    place = _place_after(prefix)
    closer = place.context if place.context in ("'", '"') else ""
    with contextlib.suppress(ValueError):  # a quote within a substitution, which shlex cannot follow
        *before, last = shlex.split(place.command.replace("\\\n", "") + closer + "''")
        if place.heredoc is None and last:  # as the whole text, the value is meant to be code
            value = quote_in_word(before, last, value)
        elif place.heredoc is not None and (reader := _reads_code_from_input([*before, last])):
            value = _quote_in_code(reader, prefix[place.heredoc.end() :].partition("\n")[2], value)
    return quote_after(prefix, value)


def quote_after(prefix: str, value: str) -> str:
    """What to write after `prefix` for the shell to see `value` as text."""
    if _HARMLESS.fullmatch(value):
        return value
    context, _, heredoc = _place_after(prefix)
    if heredoc is not None:
        if heredoc[2] not in (line.strip() for line in value.splitlines()):
            return value if heredoc[1] else re.sub(r"([\\$`])", r"\\\1", value)
        context = "<<"
    if context in _UNQUOTED:
        return shlex.quote(value)
    if context == "'":
        return value.replace("'", "'\\''")
    if context == '"':
        return f'"{shlex.quote(value)}"'
    if context == "#":
        return " ".join(value.splitlines())
    raise UserError(
        f"the value {value!r} cannot be kept as text after {context} in a shell command. "
        "Pass it through `env:`, or as an argument of its own in a list."
    )


def _quote_in_code(interpreter: str, prefix: str, value: str) -> str:
    if _SHELLS.fullmatch(interpreter):
        return quote_in_line(prefix, value)
    if _INERT.fullmatch(value):
        return value
    raise UserError(
        f"the value {value!r} would be read as code by {interpreter}. Pass it through `env:`, or as an "
        "argument after the code. If it is meant to be code, write its field as {KEY:raw}."
    )


def _interpreter_in(words: list[str]) -> tuple[str, int] | None:
    """The name of the one that the words start, perhaps behind a wrapper, and which word it is."""
    if not words:
        return None
    for at, name in enumerate(map(os.path.basename, words if _is_wrapper(words[0]) else words[:1])):
        is_known = _SHELLS.fullmatch(name) or any(re.fullmatch(kind, name) for kind in _INTERPRETERS)
        is_a_name = at > 0 and words[at - 1] in ("-n", "--name", "-p", "--prefix", "--python")
        is_a_name = is_a_name and os.path.basename(words[at - 2]) not in ("time", "sudo")  # their switches
        if is_known and not is_a_name and "=" not in words[at]:
            return name, at
    return None


def _is_wrapper(word: str) -> bool:
    return any(map(_WRAPPERS.fullmatch, (word, os.path.basename(word))))


def _find_code(words: list[str]) -> tuple[str, int] | None:
    if (found := _interpreter_in(words)) is None:
        return None
    name, at = found[0], found[1] + 1
    if option := next((option for kind, option in _INTERPRETERS.items() if re.fullmatch(kind, name)), None):
        while at < len(words) - 1 and words[at].startswith("-") and words[at] not in ("-", "-m"):
            if re.fullmatch(option, words[at]):
                return name, at + 1
            at += 2 if words[at] in ("-W", "-X") else 1
        return None
    has_text = False
    while at < len(words) and words[at].startswith(("-", "+")):
        has_text |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", words[at]))
        at += 2 if _TAKES_A_VALUE.fullmatch(words[at]) else 1
    return (name, at) if has_text and at < len(words) else None


def _reads_code_from_input(words: list[str]) -> str | None:
    """The interpreter's name, if it is given no script."""
    if (found := _interpreter_in(words)) is None:
        return None
    script = next((word for word in words[found[1] + 1 :] if not re.match(r"-[^s]|\d?[<>]|$", word)), "-")
    return found[0] if script in ("-", "-s") else None


def _place_after(text: str) -> _Place:
    stack, starts = [""], {1: 0}  # by depth, where the current command starts
    waiting: list[tuple[str, re.Match[str]]] = []
    at = 0
    while at < len(text):
        context = stack[-1]
        if text[at] == "\\" and context not in ("'", "#"):
            if at + 1 == len(text):
                return _Place("\\")
            at += 2
        elif context and text.startswith(_CLOSERS[context], at):
            at += 0 if stack.pop() == "#" else len(_CLOSERS[context])
        elif context in ("'", "$'", "#", "`"):
            at += 1
        elif context in _UNQUOTED and text[at] == "\n" and waiting:
            command, heredoc = waiting.pop(0)
            end = re.compile(rf"^\t*{re.escape(heredoc[2])}(?=\n)", re.MULTILINE).search(text, at)
            if end is None:
                return _Place(context, command, heredoc)
            at = end.end()
        elif context in _UNQUOTED and text[at] == "#" and text[at - 1 : at] in ("", *" \t\n;&|("):
            stack.append("#")
        elif context in _UNQUOTED and text[at - 1 : at] != "<" and (found := _HEREDOC.match(text, at)):
            waiting.append((text[starts[len(stack)] : at], found))
            at = found.end()
        elif context in _UNQUOTED and text[at] in "\n;&|)" and text[at - 1 : at + 1] != ">&":
            at = starts[len(stack)] = at + 1
        else:
            openers = _OPENERS if context == '"' else _UNQUOTED_OPENERS
            if opener := next((word for word in openers if text.startswith(word, at)), ""):
                stack.append(opener)
                starts[len(stack)] = at + len(opener)
            at += len(opener) or 1
    depth = max(depth for depth, context in enumerate(stack, 1) if context in _UNQUOTED)
    # Arithmetic and backquotes read their contents a second time, whatever quotes are inside them.
    context = next((outer for outer in stack if outer in ("`", "$((", "((")), stack[-1])
    return _Place(context, "" if context == "#" else text[starts[depth] :])
