"""What a command for the shell does with arguments that are added to its end."""

import re
import shlex

from runyard.base.errors import UserError
from runyard.spec.job import Command, Job

_PROGRAM = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|.*\.(?:py|sh)")


def check_shell_line(job: Job) -> None:
    if job.resume is not None and job.resume.args and not takes_more_words(job.resume.command or job.command):
        raise UserError(
            f"{job.name}: the arguments under `resume:` would go to the last of the command's several "
            "programs. Write the whole line instead: resume: {command: ...}"
        )


def takes_more_words(command: Command | None) -> bool:
    """Whether words that are added to the end reach the command's one main program."""
    if not isinstance(command, str):
        return command is not None
    lexer = shlex.shlex(command.replace("\\\n", " ").strip(), posix=True, punctuation_chars=";&|\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    parts: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word.strip(";&|\n") or (
                word == "&" and parts[-1] and parts[-1][-1].endswith(">")
            ):  # as in 2>&1
                parts[-1].append(word)
            else:
                parts.append([])
    except ValueError:
        return False
    is_main = [
        any(_PROGRAM.fullmatch(word) for word in part) and part[0] not in ("source", ".") for part in parts
    ]
    return bool(parts[-1]) and not any(is_main[:-1]) and not any(word.startswith("#") for word in parts[-1])
