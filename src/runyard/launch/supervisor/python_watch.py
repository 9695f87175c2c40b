"""Keeps `environment.json` true to the Pythons that a job starts, and to the libraries that they load."""

import ast
import contextlib
import os
import re
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from runyard.base.files import file_stamp
from runyard.base.units import first_few
from runyard.base.version import VERSION
from runyard.launch.host.python_env import PYTHON, as_it_is_now, describe_environment, python_of, survey
from runyard.launch.job.variables import PYTHON_HOOK
from runyard.launch.project.fingerprints import named_paths
from runyard.launch.project.libraries import Stamps, describe_library, importable_by
from runyard.launch.project.originals import SEARCHED_VIEW, WHOLE_VIEW
from runyard.spec.secrets import Secrets
from runyard.spec.template import words_of
from runyard.store import records
from runyard.store.environments import changes_between, changes_since_submission
from runyard.store.records import Environment, Library, Python
from runyard.store.run import Attempt
from runyard.store.snapshots import Snapshot, Snapshots

_POLL_SECONDS = 0.5
_UNSEEN = "a Python ran without runyard's hook, so what it imported is not known"


class PythonWatch:
    """Reads what `python_hook/runyard_loads.py` notes. It has a thread, since a library may be large."""

    def __init__(self, attempt: Attempt, folder: Path, original_of: Callable[[str], str]) -> None:
        self._attempt, self._notes, self._original_of = attempt, folder / "pythons", original_of
        self._views = [f"{attempt.run.path.resolve()}/mounts/{name}" for name in (SEARCHED_VIEW, WHOLE_VIEW)]
        self._request = request = attempt.request()
        self._is_contained = bool(request.job.image and request.target.container)
        self._before = self._written = attempt.environment()
        self._began = start.time if (start := attempt.start()) else 0.0
        self._snapshot = Snapshot(files={})
        self._taken: set[str] = set()
        self._pythons: list[Python] = []
        self._main: str | None = None  # the first interpreter that loaded the project's code
        self._loaded: dict[str, set[tuple[str, tuple[int, int]]]] = defaultdict(set)  # by library
        self._imported: set[str] = set()
        self._names: dict[str, str] = {}
        self._libraries: dict[str, tuple[Library, Stamps]] = {}
        self._unhooked: set[tuple[str, str]] = set()  # interpreters, each with its PYTHONPATH
        self._doubts: list[str] = []
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def look_at(self, processes: Iterable[psutil.Process]) -> None:
        """A Python skips the hook if a script has replaced PYTHONPATH, or with -I, -E or -S."""
        for process in () if self._is_contained else processes:
            with contextlib.suppress(psutil.Error, IndexError):
                words, variables = process.cmdline(), process.environ()
                if not (PYTHON.fullmatch(words[0]) and "RUNYARD_WATCH" in variables):
                    continue
                path = variables.get("PYTHONPATH", "")
                is_runyards = any(PYTHON_HOOK.rpartition("/")[0] in word for word in words[1:4])
                if not is_runyards and (PYTHON_HOOK not in path or _skips_the_hook(words[1:])):
                    self._unhooked |= {(_program(words[0], variables, process.cwd()), path)}

    def finish(self, say: Callable[[str], None]) -> None:
        self._is_over.set()
        self._thread.join()
        if self._written is not None and (changes := changes_since_submission(self._written)):
            say(f"warning: packages changed after submission: {first_few(changes)}.")

    def _follow(self) -> None:
        with contextlib.suppress(OSError, records.DamagedRecord):  # the record then stays unfinished
            if (code := self._request.code) is not None and code.snapshot is not None:
                self._snapshot = Snapshots(self._attempt.run.path.parent).read(code.snapshot)
            while not self._is_over.wait(_POLL_SECONDS):
                if self._take_notes():
                    self._write(is_whole=False)
            self._take_notes()
            self._conclude()
            self._write(is_whole=True)

    def _take_notes(self) -> bool:
        names = os.listdir(self._notes) if self._notes.is_dir() else []
        new = [self._notes / name for name in names if name.isdecimal() and name not in self._taken]
        for path in sorted(new, key=lambda path: file_stamp(path)[1]):
            self._taken.add(path.name)
            with contextlib.suppress(ValueError, SyntaxError):  # the hook met a full disk
                note = ast.literal_eval(path.read_text(encoding="ascii"))
                if "installed" in note:
                    self._imported.add(self._original(note["installed"]))
                elif "python" in note:
                    self._take_python(note)
                else:
                    self._take_file(note)
        for place, loaded in self._loaded.items():
            if new and not (place in self._libraries and loaded <= self._libraries[place][1].items()):
                self._libraries[place] = describe_library(self._names[place], place)
        return bool(new)

    def _take_python(self, note: dict[str, Any]) -> None:
        found = [(self._original(folder), names) for folder, names in note["found"]]
        python = python_of(note["python"], self._original(note["by"]), note["stamp"], found)
        if python not in self._pythons:
            self._pythons.append(python)

    def _take_file(self, note: dict[str, Any]) -> None:
        file, place = self._original(note["file"]), self._original(note["package"])
        code = self._request.code
        if code is not None and Path(file).is_relative_to(code.root):
            if code.snapshot is None or os.path.relpath(file, code.root) in self._snapshot.files:
                self._main = self._main or self._original(note["by"])
                return
            if os.path.relpath(place, code.root) in self._snapshot.folders:  # such as a compiled extension
                place = file
        is_new = note["stamp"][1] / 1e9 > self._began
        is_jobs_own = is_new and file_stamp(Path(note["file"])) not in ((0, 0), file_stamp(Path(file)))
        if not (is_jobs_own or Path(file).is_relative_to(self._attempt.run.path.parent)):
            name = os.path.basename(file) if note["name"] == "__main__" else note["name"].partition(".")[0]
            self._names.setdefault(place, name)
            self._loaded[place].add((file, note["stamp"]))

    def _original(self, path: str) -> str:
        """The job may know a file by its place in the working folder, or in a view of the originals."""
        view = next((view for view in self._views if path.startswith(f"{view}/")), None)
        found = path.removeprefix(view) if view else self._original_of(path)
        return os.fsencode(found).decode(errors="replace")

    def _conclude(self) -> None:
        for place, loaded in self._loaded.items():
            library, stamps = self._libraries[place]
            is_temporary = all(stamp[1] / 1e9 > self._began for _, stamp in loaded)
            if not os.path.exists(place) and (is_temporary or self._is_contained):
                del self._libraries[place]
            elif not (library.digest and loaded <= stamps.items()):
                self._libraries[place] = replace(library, digest=""), {}
                self._doubts.append(f"{place} changed while the job was loading it")
        if self._is_contained:
            return
        for python in {python.interpreter: python for python in self._pythons}.values():
            now = as_it_is_now(python)
            if now.path == python.path and (changes := changes_between(python, now)):
                self._doubts.append(f"packages changed while the job ran: {first_few(changes)}")
        unseen = [survey(program, tuple(self._entries(path))) for program, path in sorted(self._unhooked)]
        unseen = [one for one in unseen if not any(os.path.exists(f"{at}/runyard.pth") for at in one.path)]
        if not (self._pythons or unseen) and self._names_python():
            unseen = [
                describe_environment(self._request.job, Secrets(), self._request.target.python).expected
            ]
        for python in unseen:
            self._add_unseen(python)

    def _entries(self, search_path: str) -> Iterable[str]:
        for entry in filter(None, search_path.split(os.pathsep)):
            yield self._original(os.path.normpath(os.path.join(self._request.job.directory, entry)))

    def _names_python(self) -> bool:
        """In its command or a script of that. Such a job may end before its processes are looked at."""
        job = self._request.job
        if job.recipe is not None:
            return False
        texts = [" ".join(words_of(job.command))]
        for path in named_paths(job):
            if path.endswith((".sh", ".bash", ".sbatch", ".slurm")):
                with contextlib.suppress(OSError):
                    texts.append(Path(path).read_text(encoding="utf-8", errors="replace"))
        return any(PYTHON.search(re.sub(r"(?m)^\s*#.*", "", text)) for text in texts)

    def _add_unseen(self, python: Python) -> None:
        self._doubts += [_UNSEEN] * (_UNSEEN not in self._doubts)
        self._pythons.append(python)
        root = self._request.code.root if self._request.code else PYTHON_HOOK
        for place in importable_by(python):
            name = os.path.basename(place).removesuffix(".py")
            is_own = name == "runyard" or place.startswith((f"{root}/", PYTHON_HOOK))
            if not (is_own or place in self._libraries):
                self._libraries[place] = describe_library(name, place)

    def _write(self, *, is_whole: bool) -> None:
        before = self._before
        expected = before and before.expected
        ran = [python for python in self._pythons if python.interpreter == self._main] or self._pythons
        if (main := ran[-1] if ran else expected) is None:
            return
        if expected and ran and self._is_contained:  # the host's, whose path may be that of the image's
            expected = replace(expected, interpreter="")
        found = Environment(
            **main.fields(),
            runyard=VERSION,
            secrets=before.secrets if before else [],
            has_run=bool(ran),
            others=[python for python in self._pythons if python is not main],
            submitted=expected if expected and changes_between(expected, main) else None,
            libraries=[self._libraries[place][0] for place in sorted(self._libraries)],
            imported=sorted(self._imported),
            doubts=self._doubts,
            is_whole=is_whole,
        )
        if found != self._written:
            records.write(self._attempt.environment_path, found)
            self._written = found


def _skips_the_hook(arguments: list[str]) -> bool:
    for word in arguments:
        if re.match(r"-[bBdOPqsuv]*[IES]", word):
            return True
        if not re.fullmatch(r"-[bBdOPqsuv]+", word):
            break
    return False


def _program(word: str, variables: dict[str, str], folder: str) -> str:
    return (
        os.path.join(folder, word) if "/" in word else shutil.which(word, path=variables.get("PATH")) or word
    )
