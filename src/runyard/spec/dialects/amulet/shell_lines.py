"""Joins a job's lines into one script that stops at the first line that fails."""

import re

_GOES_ON = re.compile(r"(?:[&|\\{(]|\b(?:then|do|else|in))\s*$|<<")


def script_of(lines: list[str]) -> str:
    lines = [_tidy(line.strip("\n")) for line in lines if line.strip()]
    if len(lines) == 1 and "\n" not in lines[0]:
        return lines[0]
    script = ["set -e"]
    for number, line in enumerate(lines, start=1):
        script.append(line)
        # `set -e` overlooks a failure on the left of `&&`.
        if "&&" in line.rpartition("\n")[2] and number < len(lines) and _is_complete(line):
            script.append("(exit $?)")
    return "\n".join(script)


def _tidy(line: str) -> str:
    """Runs of spaces between words mean nothing, and differ between a file and a copy from a web page."""
    return line if re.search(r"""["'`\\\n]|\$\{""", line) else re.sub(r"[ \t]+", " ", line).strip()


def _is_complete(line: str) -> bool:
    return not _GOES_ON.search(line) and not re.match(r"\s*(?:if|elif|while|until)\b|.*;;\s*$", line)
