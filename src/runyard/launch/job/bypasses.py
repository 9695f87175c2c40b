"""Reads a job's command and scripts for the ways to its project's originals that no hook would catch.

What it finds refuses a job or marks its record. It is asked about an edit only where no mount can hide that.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from string import Template

from runyard.base.errors import UserError
from runyard.launch.project.workspace import Workspace
from runyard.spec.job import Job
from runyard.spec.template import command_of, env_of, words_of

_COMMAND = "its command"
_PACKAGES = "lib/*/site-packages"
_LONGEST = 1 << 20
_WORD = re.compile(r"[\w.+-]+")
_COMMENT = re.compile(r"^\s*#(?!!).*", re.MULTILINE)
_ASSIGNMENT = re.compile(r"^\s*(?:export\s+)?(\w+)=(\S+)\s*$", re.MULTILINE)
_CD = re.compile(r"(?:^|[\s;&|(])cd\s+(?:-\w*\s+)*((?:\"[^\"]*\"|'[^']*'|[^\s;&|)])+)")
_NO_HOOK = re.compile(
    r"""\bpython[\d.]*["',\s]+(?:-\w+["',\s]+)*?-[bBdiOPqsuv]*[IE]|sys\.executable[",'\s]+-[IE]"""
    r"""|\bPYTHONPATH(?:=|["']\]?\s*[=:](?!=))(?![^\n;]*PYTHONPATH)|(?:unset|-u)\s+PYTHONPATH"""
)
_PYTHONS_SCRIPT = re.compile(r"\bpython[\d.]*(?:\s+-[uB])*\s+\S+")  # which the hook sees to
_NO_VARIABLES = re.compile(r"\benv\s+(?:-i?|--ignore-environment)\s")
_BASH = re.compile(r"#!.*\bbash\b")


class Bypasses:
    def __init__(self, job: Job, workspace: Workspace, folders: set[str]) -> None:
        """`folders` are those of the code."""
        self._job, self._workspace, self._folders = job, workspace, folders
        self._roots = {str(workspace.root), os.path.realpath(workspace.root)}

    def check_folders(self) -> None:
        """Only bash reads a file at its start, so nothing can lead another shell back from a `cd`."""
        for name, text in self._texts.items():
            if "cd" in text and self._is_for_another_shell(name):
                for folder in filter(self._is_projects, map(_unquoted, _CD.findall(self._expanded(text)))):
                    raise UserError(
                        f"{name} changes to {folder}, where its writes would reach your own files and not "
                        "the run's. Remove that `cd`, since the job starts in its copy of the project, or "
                        "run the script with bash. To write in the project itself, use --in-place."
                    )

    def way_to(self, edited: list[str]) -> str | None:
        """How the job could run one of these files, and what to change, as the end of a sentence."""
        texts = {name: self._expanded(text) for name, text in self._texts.items()}
        naming = [name for name, text in texts.items() if name != _COMMAND and self._names_project(text)]
        for name, path in ((name, path) for name in naming for path in edited):
            if any(f"{root}/{path}" in _PYTHONS_SCRIPT.sub("", texts[name]) for root in self._roots):
                return f"{name} names {path} by its absolute path. Use a relative one"
        if not any(path.endswith(".py") for path in edited):
            return None
        for name, text in self._texts.items():
            has_variables = not _NO_VARIABLES.search(text)
            if has_variables and not _NO_HOOK.search(text):
                continue
            for packages in self._with_editable_install(" ".join(texts.values())):
                if not (has_variables and (packages / "runyard.pth").exists()):
                    return (
                        f"{name} replaces or ignores PYTHONPATH, and {packages} leads to the project. Keep "
                        "that variable, as in PYTHONPATH=src:$PYTHONPATH, or install runyard there"
                    )
            if naming:
                return (
                    f"{name} replaces or ignores PYTHONPATH, and {naming[0]} names the project by its "
                    "absolute path. Use a relative one"
                )
        return None

    @functools.cached_property
    def _texts(self) -> dict[str, str]:
        """The command, the recorded scripts that it names, and those that they name in turn."""
        by_last_part: dict[str, list[str]] = {}
        for name, entry in self._workspace.snapshot.files.items():
            if entry.executable or name.endswith((".py", ".sh", ".bash", ".zsh", ".sbatch", ".slurm")):
                by_last_part.setdefault(os.path.basename(name), []).append(name)
        command = command_of(self._job)
        texts = {_COMMAND: command if isinstance(command, str) else " ".join(words_of(command))}
        waiting = [_COMMAND]
        for caller in waiting:
            for word in dict.fromkeys(_WORD.findall(texts[caller])):
                names = by_last_part.get(word, [])
                exact = [name for name in names if name in texts[caller]]
                for name in {*([max(exact, key=len)] if exact else names)} - texts.keys():
                    with contextlib.suppress(OSError), open(self._workspace.project / name, "rb") as file:
                        texts[name] = _COMMENT.sub("", os.fsdecode(file.read(_LONGEST)))
                        waiting.append(name)
        return texts

    def _is_for_another_shell(self, name: str) -> bool:
        if name == _COMMAND:
            return bool(re.search(r"(?:^|[\s/])(?:z|t?c|k)sh\s+-\w*c", self._texts[name]))
        if name.endswith(".py"):
            return False
        call = rf"""(?:^|[\s/;&|("'])(\w*sh|source|\.)\s+(?:-\w+\s+)*\S*{re.escape(os.path.basename(name))}"""
        if shells := {shell for text in self._texts.values() for shell in re.findall(call, text)}:
            return not shells <= {"bash", "source", "."}
        return bool(re.match(r"#!.*sh\b", self._texts[name])) and not _BASH.match(self._texts[name])

    def _expanded(self, text: str) -> str:
        """With the variables that are known before it runs."""
        variables = {**os.environ, **env_of(self._job), "PWD": ".", "SLURM_SUBMIT_DIR": "."}
        text = re.sub(r"""(?<![^\s="'])~/""", "$HOME/", text)
        for name, value in _ASSIGNMENT.findall(text):
            variables[name] = Template(_unquoted(value)).safe_substitute(variables)
        return Template(text).safe_substitute(variables)

    def _is_projects(self, folder: str) -> bool:
        root = os.path.realpath(self._workspace.root)
        return os.path.isabs(folder) and os.path.realpath(folder) in (root + one for one in self._folders)

    def _names_project(self, text: str) -> bool:
        return any(re.search(rf"{re.escape(root)}(?![\w.-])", text) for root in self._roots)

    def _with_editable_install(self, text: str) -> Iterator[Path]:
        """The folders of packages that lead to the project, among those of every environment in sight."""
        home, variables = Path(os.path.expanduser("~")), {**os.environ, **env_of(self._job)}
        prefixes = {Path(sys.prefix), home / ".local"}
        prefixes |= {Path(folder).parent for folder in variables.get("PATH", "").split(os.pathsep)}
        prefixes |= {self._workspace.root / name for name in self._workspace.snapshot.linked}
        for prefix in re.findall(r"""([^\s"'=:]+)/bin\b""", text):
            prefixes.add(Path(self._job.directory, prefix).resolve())
        with contextlib.suppress(OSError):
            known = os.fsdecode((home / ".conda/environments.txt").read_bytes()).splitlines()
            prefixes |= {Path(prefix) for prefix in known if os.path.basename(prefix) in text}
        for packages in (folder for prefix in sorted(prefixes) for folder in prefix.glob(_PACKAGES)):
            for file in (*packages.glob("*.pth"), *packages.glob("_*editable*.py")):
                with contextlib.suppress(OSError):
                    if self._names_project(os.fsdecode(file.read_bytes())):
                        yield packages
                        break


def _unquoted(word: str) -> str:
    return word.replace('"', "").replace("'", "")
