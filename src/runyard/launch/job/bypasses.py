"""The ways from a job's scripts to its project's originals that no hook would catch.

They are read from text, so they decide only what is refused or marked, and never what a job sees.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from runyard.base.errors import UserError
from runyard.launch.job.scripts import COMMAND, Scripts
from runyard.launch.project.workspace import Workspace
from runyard.spec.job import Job
from runyard.spec.template import env_of

_PACKAGES = "lib/*/site-packages"
_CD = re.compile(r"(?:^|[\s;&|(@])(?:cd|pushd)\s+(?:-\w*\s+)*[^\s;&|)]+")
_CHDIR = re.compile(r"\b(?:chdir\(|cwd=)[^\s,)]+")
_PYTHONS_SCRIPT = re.compile(r"\bpython[\d.]*(?:\s+-[uB])*\s+[^\s-]\S*")
_IMPORT_PATH = re.compile(r"\bsys\.path\.(?:append|insert)\([^)\n]*")
_HOOKED = re.compile("|".join(way.pattern for way in (_CD, _CHDIR, _PYTHONS_SCRIPT, _IMPORT_PATH)))
_NO_HOOK = re.compile(
    r"\b(?:python[\d.]*|sys\.executable)[,\s]+(?:-\w+[,\s]+)*?-[bBdiOPqsuv]*[IE]"
    r"|\bPYTHONPATH\]?\s*[=:](?!=)(?![^\n;]*PYTHONPATH)|(?:unset|-u)\s+PYTHONPATH"
)
_NO_VARIABLES = re.compile(r"\benv\s+(?:-i?|--ignore-environment)\s")
_BASH = re.compile(r"#!.*\bbash\b")


class Bypasses:
    def __init__(self, job: Job, workspace: Workspace, folders: set[str]) -> None:
        """`folders` are those of the code."""
        self._job, self._workspace, self._folders = job, workspace, folders
        self._scripts = Scripts(job, workspace)

    def check_folders(self) -> None:
        """Only bash reads a file at its start, so nothing can lead another shell back from a `cd`."""
        for name, text in self._scripts.texts.items():
            entered = self._scripts.paths_in(" ".join(_CD.findall(text))) & self._folders
            if entered and self._is_for_another_shell(name):
                raise UserError(
                    f"the script {name} changes to {self._workspace.root}{min(entered)}, where its writes "
                    "would reach your own files and not the run's. Remove that `cd`, since the job starts in "
                    "its copy of the project, or have bash run the script. To write in the project itself, "
                    "use --in-place."
                )

    def naming(self, path: str) -> str | None:
        """The script that uses this recorded file by its absolute path, in a way that no hook sees to."""
        word = re.compile(rf"(?<![\w.-]){re.escape(os.path.basename(path))}(?![\w.-])")
        for name, text in self._scripts.texts.items():
            if name != COMMAND and word.search(text):  # the command's own paths are changed to the copy's
                rest = _HOOKED.sub("", text)
                paths = self._scripts.paths_in(rest) if word.search(rest) else ()
                if any(f"/{path}/".startswith(f"{named}/") for named in paths):
                    return name
        return None

    def way_to(self, edited: list[str]) -> str | None:
        """How the job could run one of these files, and what to change, as the end of a sentence."""
        for path in edited:
            if name := self.naming(path):
                return f"{name} names {path} by its absolute path. Use a relative one"
        texts = self._scripts.texts if any(path.endswith(".py") for path in edited) else {}
        for name, text in texts.items():
            has_variables = not _NO_VARIABLES.search(text)
            if has_variables and not _NO_HOOK.search(text):
                continue
            for packages in self._with_editable_install(" ".join(texts.values())):
                if not (has_variables and (packages / "runyard.pth").exists()):
                    return (
                        f"{name} replaces or ignores PYTHONPATH, and {packages} leads to the project. Keep "
                        "that variable, as in PYTHONPATH=src:$PYTHONPATH, or install runyard there"
                    )
            for other in texts:
                if self._scripts.paths_in(_CD.sub("", texts[other])) & self._code(other):
                    return (
                        f"{name} replaces or ignores PYTHONPATH, and {other} names the project by its "
                        "absolute path. Use a relative one"
                    )
        return None

    def is_led_back(self) -> bool:
        """Whether the job means to work in the project itself, so that a hook moves it to the copy."""
        for name, text in self._scripts.texts.items():
            uses = " ".join(use for way in (_CD, _CHDIR, _PYTHONS_SCRIPT) for use in way.findall(text))
            if self._scripts.paths_in(uses) & self._code(name):
                return True
        return False

    def data_paths(self) -> set[str]:
        """What the job names in its project by an absolute path, other than code."""
        found: set[str] = set()
        for name, text in self._scripts.texts.items():
            paths = self._scripts.paths_in(text) - self._folders
            found |= {
                path for path in paths if name != COMMAND or path[1:] not in self._workspace.snapshot.files
            }
        return found

    def _code(self, script: str) -> set[str]:
        files = () if script == COMMAND else self._workspace.snapshot.files
        return self._folders | {f"/{name}" for name in files if name.endswith(".py")}

    def _is_for_another_shell(self, name: str) -> bool:
        texts = self._scripts.texts
        if name == COMMAND:
            return bool(re.search(r"(?:^|[\s/])(?:z|t?c|k)sh\s+-\w*c", texts[name]))
        if name.endswith("Makefile"):
            return not re.search(r"^SHELL\b.*bash", texts[name], re.MULTILINE)
        if name.endswith(".py"):
            return False
        call = rf"(?:^|[\s/;&|(])(\w*sh|source|\.)\s+(?:-\w+\s+)*\S*{re.escape(os.path.basename(name))}"
        if shells := {shell for text in texts.values() for shell in re.findall(call, text)}:
            return not shells <= {"bash", "source", "."}
        return bool(re.match(r"#!.*sh\b", texts[name])) and not _BASH.match(texts[name])

    def _with_editable_install(self, text: str) -> Iterator[Path]:
        """The folders of packages that lead to the project, among those of every environment in sight."""
        home, variables = Path(os.path.expanduser("~")), {**os.environ, **env_of(self._job)}
        prefixes = {Path(sys.prefix), home / ".local"}
        prefixes |= {Path(folder).parent for folder in variables.get("PATH", "").split(os.pathsep)}
        prefixes |= {self._workspace.root / name for name in self._workspace.snapshot.linked}
        for prefix in re.findall(r"(?<![^\s=:])([^\s=:\0\x01]+)/bin\b", text):
            prefixes.add(Path(self._job.directory, prefix).resolve())
        with contextlib.suppress(OSError):
            known = os.fsdecode((home / ".conda/environments.txt").read_bytes()).splitlines()
            prefixes |= {Path(prefix) for prefix in known if os.path.basename(prefix) in text}
        for packages in (folder for prefix in sorted(prefixes) for folder in prefix.glob(_PACKAGES)):
            for file in (*packages.glob("*.pth"), *packages.glob("_*editable*.py")):
                with contextlib.suppress(OSError):
                    if self._scripts.paths_in(self._scripts.marked(os.fsdecode(file.read_bytes()))):
                        yield packages
                        break
