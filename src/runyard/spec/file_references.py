"""`run:29/out/ckpt.pt` in a job's command, settings or variables: a file that another run wrote."""

import re
from collections.abc import Callable
from typing import NamedTuple

from runyard.spec.job import Command, Job, Resume
from runyard.spec.shell_quoting import find_shell_text, quote_after
from runyard.spec.template import render_command, render_text
from runyard.spec.values import Tree, map_text

PREFIX = "run:"  # also of a record's needs that stand for such references
SELF = "self"

# The reference is a whole value, or all that follows `KEY=`. In a shell line it ends where the word does.
_IN_A_WORD = re.compile(r"(?P<before>\A(?:[^\s=]*=)?)run:(?P<run>[^\s/]+)/(?P<path>.*)\Z")
_IN_A_SHELL_LINE = re.compile(
    r"""(?P<before>(?<![^\s='"]))run:(?P<run>[^\s/'"$`]+)/"""
    r"""(?P<path>(?:\$RUNYARD_OUTPUT)?[^\s'";&|<>()$`]*)(?![^\s'";&|<>)])"""
)


class Reference(NamedTuple):
    run: str  # a number, `last`, a name, or `self`
    path: str  # may be a glob

    def __str__(self) -> str:
        return f"{PREFIX}{self.run}/{self.path}"


Change = Callable[[Reference], str]


def references_in(job: Job) -> list[Reference]:
    found: list[Reference] = []

    def note(reference: Reference) -> str:
        found.append(reference)
        return ""

    if PREFIX in repr((job.config, job.command, job.env, job.resume)):
        config = in_settings(job.spelled_config(), note)
        in_settings({name: render_text(value, config) for name, value in job.env.items()}, note)
        resuming = [job.resume.args, job.resume.command] if job.resume else []
        for command in filter(None, (job.command, *resuming)):
            in_command(render_command(command, config), note)
    return list(dict.fromkeys(found))


def in_settings(settings: Tree, change: Change) -> Tree:
    return map_text(settings, lambda text: _in_word(text, change))


def in_command(command: Command, change: Change, *, quotes: bool = True) -> Command:
    """Without `quotes`, what `change` returns is a reference again, and goes in as it is."""
    if isinstance(command, str):
        return _in_shell_line(command, change, quotes)
    _, line_at = find_shell_text(command) or ("", None)
    return [
        _in_shell_line(word, change, quotes) if at == line_at else _in_word(word, change)
        for at, word in enumerate(command)
    ]


def with_runs_renamed(job: Job, names: dict[str, str]) -> Job:
    """The same job, whose references name their runs as `names` says."""
    if not names:
        return job

    def rename(reference: Reference) -> str:
        return str(reference._replace(run=names.get(reference.run, reference.run)))

    def renamed(command: Command | None) -> Command | None:
        return command and in_command(command, rename, quotes=False)

    resume = job.resume and Resume(
        args=list(in_command(job.resume.args, rename, quotes=False)), command=renamed(job.resume.command)
    )
    settings = {name: in_settings(getattr(job, name), rename) for name in ("config", "spelling", "env")}
    return job.but(command=renamed(job.command), resume=resume, **settings)


def _in_word(word: str, change: Change) -> str:
    return _IN_A_WORD.sub(lambda match: match["before"] + change(_reference(match)), word)


def _in_shell_line(line: str, change: Change, quotes: bool) -> str:
    def changed(match: re.Match[str]) -> str:
        text = change(_reference(match))
        return quote_after(line[: match.start()], text) if quotes and text != match[0] else text

    return _IN_A_SHELL_LINE.sub(changed, line)


def _reference(match: re.Match[str]) -> Reference:
    return Reference(match["run"], match["path"])
