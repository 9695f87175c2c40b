"""Quotes a value for the exact place in a shell line where it is inserted."""

import os
import re
import shlex

from runyard.base.errors import UserError

_SHELLS = ("bash", "sh", "dash")
_WRAPPERS = re.compile(
    r"env|exec|nice|ionice|nohup|setsid|time|timeout|stdbuf|taskset|numactl|xvfb-run|srun"
    r"|conda|mamba|micromamba|uv|poetry|pixi"
)
_TAKES_A_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|--rcfile|--init-file")
_HARMLESS = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_HEREDOC = re.compile(r"<<-?[ \t]*(['\"\\]?)([\w.-]+)['\"]?")
_OPENERS = {"$((": "))", "$(": ")", "${": "}", "`": "`"}
_UNQUOTED_OPENERS = {**_OPENERS, "$'": "'", "((": "))", "(": ")", "'": "'", '"': '"'}
_CLOSERS = {**_UNQUOTED_OPENERS, "#": "\n"}
_UNQUOTED = ("", "$(", "(")


def find_shell_text(words: list[str]) -> tuple[str, int] | None:
    """If the words give a shell its text with `-c`: the shell's name, and which word is the text."""
    names = [os.path.basename(word) for word in words]
    start = next((at for at, name in enumerate(names) if name in _SHELLS), None)
    if start is None or (start and not _WRAPPERS.fullmatch(names[0])):
        return None
    at, has_text = start + 1, False
    while at < len(words) and words[at].startswith(("-", "+")):
        has_text |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", words[at]))
        at += 2 if _TAKES_A_VALUE.fullmatch(words[at]) else 1
    return (names[start], at) if has_text and at < len(words) else None


def quote_after(prefix: str, value: str) -> str:
    """What to write after `prefix` for the shell to see `value` as text."""
    if _HARMLESS.fullmatch(value):
        return value
    context, heredoc = _context_at_end(prefix)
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


def _context_at_end(text: str) -> tuple[str, re.Match[str] | None]:
    """The innermost quote or bracket that is still open, and the here-document if the end is in one."""
    stack = [""]
    waiting: list[re.Match[str]] = []
    at = 0
    while at < len(text):
        context = stack[-1]
        if text[at] == "\\" and context not in ("'", "#"):
            if at + 1 == len(text):
                return "\\", None
            at += 2
        elif context and text.startswith(_CLOSERS[context], at):
            at += 0 if stack.pop() == "#" else len(_CLOSERS[context])
        elif context in ("'", "$'", "#", "`"):
            at += 1
        elif context in _UNQUOTED and text[at] == "\n" and waiting:
            heredoc = waiting.pop(0)
            end = re.compile(rf"^\t*{re.escape(heredoc[2])}(?=\n)", re.MULTILINE).search(text, at)
            if end is None:
                return context, heredoc
            at = end.end()
        elif context in _UNQUOTED and text[at] == "#" and text[at - 1 : at] in ("", *" \t\n;&|("):
            stack.append("#")
        elif context in _UNQUOTED and text[at - 1 : at] != "<" and (found := _HEREDOC.match(text, at)):
            waiting.append(found)
            at = found.end()
        else:
            openers = _OPENERS if context == '"' else _UNQUOTED_OPENERS
            if opener := next((word for word in openers if text.startswith(word, at)), ""):
                stack.append(opener)
            at += len(opener) or 1
    # Arithmetic and backquotes read their contents a second time, whatever quotes are inside them.
    return next((outer for outer in stack if outer in ("`", "$((", "((")), stack[-1]), None
