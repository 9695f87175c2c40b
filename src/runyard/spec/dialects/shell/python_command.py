"""Tells whether a command starts a Python program, and parts that program from what wraps it."""

import posixpath
import re
from dataclasses import dataclass

from runyard.spec.dialects.shell.variables import Field, Unknown, Word, text_of

_PYTHON = re.compile(r"i?python[\d.]*")
_LAUNCHERS = {"torchrun", "deepspeed", "accelerate"}
_WRAPPERS = {
    *("env", "time", "nohup", "nice", "command", "stdbuf", "setsid", "timeout", "numactl", "taskset"),
    *("srun", "mpirun", "mpiexec", "horovodrun"),
}
_RUNNERS = {"uv", "conda", "mamba", "micromamba", "poetry", "pipenv", "pixi"}  # each before `run`
_WRAPPING_MODULES = {
    *("pdb", "ipdb", "cProfile", "profile", "debugpy"),
    *("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"),
}
_TOOL_MODULES = {"pip", "venv", "ensurepip", "wandb", "tensorboard.main"}


@dataclass(frozen=True)
class PythonCommand:
    wrapper: list[Field]
    program: Field  # a file, or a module's name
    arguments: list[Field]


def find_python(words: list[Field]) -> PythonCommand | None:
    names = [posixpath.basename(text_of(word)) for word in words]
    is_wrapped = names[0] in _WRAPPERS or (names[0] in _RUNNERS and names[1:2] == ["run"])
    if names[:2] in (["command", "-v"], ["command", "-V"]):
        return None
    for at, name in enumerate(names if is_wrapped else names[:1]):
        if name.endswith(".py"):
            return _program_at(words, at)
        if _PYTHON.fullmatch(name):
            return _after_interpreter(words, at + 1)
        if name in _LAUNCHERS and (name != "accelerate" or names[at + 1 : at + 2] == ["launch"]):
            return _after_launcher(words, at + 1)
    return _after_launcher(words, 1) if isinstance(words[0], Unknown) else None


def _after_interpreter(words: list[Field], at: int) -> PythonCommand | None:
    while at < len(words):
        option = text_of(words[at])
        if not option.startswith("-"):
            return _program_at(words, at)
        if re.fullmatch(r"-|-[a-zA-Z]*[cVh]|--version|--help", option):
            return None
        if module := re.fullmatch(r"-[uBEOsS]*m(.*)", option):
            if module[1]:
                words = [*words[:at], Word("-m"), Word(module[1], words[at].line), *words[at + 1 :]]
            if (name := "".join(map(text_of, words[at + 1 : at + 2]))) in _WRAPPING_MODULES:
                return _after_launcher(words, at + 2)
            return None if name in _TOOL_MODULES else _program_at(words, at + 1)
        at += 2 if option in ("-W", "-X") else 1
    return None


def _after_launcher(words: list[Field], start: int) -> PythonCommand | None:
    """Each launcher has options of its own, so the program is known by its ending or by `-m`."""
    for at in range(start, len(words)):
        word = text_of(words[at])
        if word in ("-m", "--module"):
            after = range(at + 1, len(words))
            return _program_at(
                words, next((n for n in after if not text_of(words[n]).startswith("-")), len(words))
            )
        if word.endswith(".py") and not word.startswith("-"):
            return _program_at(words, at)
    unknown = next((word for word in words if isinstance(word, Unknown)), None)
    return PythonCommand([], unknown, []) if unknown else None


def _program_at(words: list[Field], at: int) -> PythonCommand | None:
    return PythonCommand(words[:at], words[at], words[at + 1 :]) if at < len(words) else None
