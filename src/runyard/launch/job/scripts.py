"""A job's command and the recorded scripts that it calls, and the absolute paths into its project in them."""

import contextlib
import functools
import os
import re
from string import Template

from runyard.launch.project.workspace import Workspace
from runyard.spec.job import Job
from runyard.spec.template import command_of, env_of, words_of

COMMAND = "its command"
_SUFFIXES = (".py", ".sh", ".bash", ".zsh", ".sbatch", ".slurm")
_LONGEST = 1 << 20
_WORD = re.compile(r"[\w.+-]+")
_COMMENT = re.compile(r"""^[ \t]*(?:#(?!!).*|r?(\"\"\"|''')(?s:.*?)\1)""", re.MULTILINE)  # or a docstring
_ASSIGNMENT = re.compile(r"^[ \t]*(?:export\s+)?(\w+)=(\S+)[ \t]*$", re.MULTILINE)
_PROJECT = "/\1"  # stands for its path, which may hold spaces. Early Python 3.11 cuts a path at a NUL
_ABSOLUTE = re.compile(r"(?<![\w/.~*})\]])/(?!/)[^\s,;:&|()<>=`\[\]]+")


class Scripts:
    def __init__(self, job: Job, workspace: Workspace) -> None:
        self._job, self._workspace = job, workspace
        self._root = os.path.realpath(workspace.root)

    @functools.cached_property
    def texts(self) -> dict[str, str]:
        """By name, without comments or quotes, and with the variables that are known before they run."""
        by_last_part: dict[str, list[str]] = {}
        for name, entry in self._workspace.snapshot.files.items():
            last = os.path.basename(name)
            if name.endswith(_SUFFIXES) or (entry.executable and "." not in last) or last == "Makefile":
                by_last_part.setdefault("make" if last == "Makefile" else last, []).append(name)
        command = command_of(self._job)
        texts = {COMMAND: command if isinstance(command, str) else " ".join(words_of(command))}
        waiting = [COMMAND]
        for caller in waiting:
            for word in dict.fromkeys(_WORD.findall(texts[caller])):
                names = by_last_part.get(word, []) if word != "make" or not caller.endswith(".py") else []
                exact = [name for name in names if name in texts[caller] or name == "Makefile"]
                for name in sorted({*([max(exact, key=len)] if exact else names)} - texts.keys()):
                    with contextlib.suppress(OSError), open(self._workspace.project / name, "rb") as file:
                        texts[name] = _COMMENT.sub("", os.fsdecode(file.read(_LONGEST)))
                        waiting.append(name)
        return {name: self._expanded(text) for name, text in texts.items()}

    def paths_in(self, text: str) -> set[str]:
        """As what follows the project's own path, so that is "", and a file is like "/train.py"."""
        found = set()
        for path in set(_ABSOLUTE.findall(text)):
            if path.startswith(_PROJECT):
                found.add(os.path.normpath(path).removeprefix(_PROJECT))
            elif "\0" not in path and f"{os.path.realpath(path)}/".startswith(f"{self._root}/"):
                found.add(os.path.realpath(path).removeprefix(self._root))
        return {path for path in found if path[:1] in ("", "/")}

    def marked(self, text: str) -> str:
        """Any text, made ready for `paths_in`."""
        for root in sorted({self._root, str(self._workspace.root)}, key=len, reverse=True):
            text = re.sub(rf"{re.escape(root)}(?![\w.-])", _PROJECT, text)
        return text.replace('"', "").replace("'", "")

    def _expanded(self, text: str) -> str:
        variables = {**os.environ, **env_of(self._job), "PWD": ".", "SLURM_SUBMIT_DIR": "."}
        variables.pop("PYTHONPATH", None)  # whether a script keeps it must still show
        text = re.sub(r"""(?<![^\s="'])~/""", "$HOME/", text)
        for name, value in _ASSIGNMENT.findall(text):
            if name != "PYTHONPATH":
                variables[name] = Template(value).safe_substitute(variables)
        return self.marked(Template(text).safe_substitute(variables))
