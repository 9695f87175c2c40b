"""From a script's text to its last Python command."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runyard.base.errors import UserError
from runyard.spec.dialects.shell.interpreter import Follower, Launch, Refusal, Stop
from runyard.spec.dialects.shell.syntax import Source
from runyard.spec.dialects.shell.variables import (
    ARGUMENTS,
    CannotFollow,
    Unknown,
    Value,
    Variables,
    Word,
    known,
    text_of,
)


@dataclass(frozen=True)
class LaunchScript:
    line: int
    program: str  # a file, or a module's name
    flags: list[Word]
    wrapper: list[str]  # what comes before the program, such as `torchrun --nproc_per_node 8`; `?` if unknown
    env: dict[str, Word]  # what the script exports
    directory: Path  # where the command starts: the script's folder, unless it changes to another
    notes: list[str]


def read_launch_script(
    text: str, path: Path, environ: Mapping[str, str], arguments: Sequence[str] = ()
) -> LaunchScript:
    """Follow the script as if `path ARGUMENTS` were run in its own folder with the variables `environ`.

    `pasted.read_text` gives the text of a file that may have been copied from a web page.
    """
    source = Source(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
    if flaw := source.first_error():
        raise UserError(f"{path}:{source.line(flaw)}: runyard cannot read this as shell syntax.")
    follower = Follower(source, _first_variables(path.absolute(), environ, arguments))
    stop = None
    try:
        follower.run(source.root.children)
    except Stop as stopped:
        stop = stopped.line
    except Refusal as refusal:
        raise UserError(
            f"{path}:{refusal.line}: {refusal.reason}{'.' * (refusal.reason[-1] != '?')}"
        ) from None
    except RecursionError:
        raise UserError(f"{path}: the script is nested too deeply to follow.") from None
    if not follower.launches:
        if stop:
            raise UserError(f"{path}:{stop}: the script ends here, before it starts a Python program.")
        raise UserError(f"{path} starts no Python program, so it has no flags to take.")

    *earlier, last = follower.launches
    notes = [*follower.notes, *((launch.line, "only the last Python command is used.") for launch in earlier)]
    try:
        return _describe(last, path, notes)
    except CannotFollow as error:
        raise UserError(
            f"{path}:{error.unknown.line}: {error.unknown.reason}, and the Python command on line "
            f"{last.line} depends on it. Write the value into the script, or give the flags after `--`."
        ) from None


def _first_variables(path: Path, environ: Mapping[str, str], arguments: Sequence[str]) -> Variables:
    given = {**environ, "0": str(path), "BASH_SOURCE": str(path), "PWD": str(path.parent)}
    values: dict[str, Value] = {name: (Word(text),) for name, text in given.items() if name != "IFS"}
    return Variables(values | {ARGUMENTS: tuple(map(Word, arguments))})


def _describe(launch: Launch, path: Path, notes: list[tuple[int, str]]) -> LaunchScript:
    variables, command = launch.variables, launch.command
    if variables.doubt:
        raise CannotFollow(variables.doubt)
    program, flags = known(command.program).text, [known(word) for word in command.arguments]

    env: dict[str, Word] = {}
    for name in variables.exported:
        if isinstance(value := _single(variables.values.get(name, ())), Unknown):
            notes.append((value.line, f"{name} is not exported, since {value.reason}."))
        elif value:
            env[name] = value
    wrapper = [text_of(word) or "?" for word in command.wrapper]
    for word in command.wrapper if "env" in wrapper or "/usr/bin/env" in wrapper else []:
        if setting := re.fullmatch(r"(\w+)=(.*)", text_of(word), re.DOTALL):
            env[setting[1]] = Word(setting[2], word.line)
    if len(wrapper) > 1 or (wrapper and "python" not in wrapper[0]):
        notes.append((launch.line, f"what comes before {program} is left out; runyard starts the processes."))

    directory = path.absolute().parent
    if isinstance(folder := _single(variables.values["PWD"]), Unknown):
        notes.append((folder.line, f"{folder.reason}, so relative paths start from the script's own folder."))
    elif folder:
        directory = Path(folder.text)
    placed = [f"{path}:{line}: {text}" for line, text in sorted(set(notes))]
    return LaunchScript(launch.line, program, flags, wrapper, env, directory, placed)


def _single(value: Value) -> Word | Unknown | None:
    return value if isinstance(value, Unknown) else next(iter(value), None)
