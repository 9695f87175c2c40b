"""Keeps a job from running what has been edited in its project since the code was recorded.

A job can reach the project by its absolute path. The hooks in python_hook/ lead Python and bash back to the
run's copy. For every other way, the recorded file is mounted over each edited one, which only the job sees.
Without mounts, a job that has such a way is refused.
"""

import contextlib
import filecmp
import marshal
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from runyard.base.errors import RunyardError, UserError
from runyard.base.pulse import WATCH_VARIABLE
from runyard.base.units import first_few
from runyard.launch.job import sandbox
from runyard.launch.job.bypasses import Bypasses
from runyard.launch.job.variables import PYTHON_HOOK
from runyard.launch.project.edits import Edits, code_folders
from runyard.launch.project.workspace import Workspace, shared_paths
from runyard.spec.job import Job
from runyard.store.run import Attempt
from runyard.store.run_files import WrittenFile, written_files
from runyard.store.snapshots import Snapshots

_LOOK_SECONDS = 1.0
_STARTUP = f"{PYTHON_HOOK}/startup.sh"
_REST = 200  # times as long as a look took, for a large project or a slow file system
_NOT_RECORDED = b'raise ImportError("this file is newer than the code that runyard recorded for the run")\n'


class RecordedCode:
    """One on each node."""

    def __init__(self, workspace: Workspace, attempt: Attempt, job: Job) -> None:
        self._workspace, self._root = workspace, workspace.root
        self._run, self._directory = attempt.run, job.directory
        self._store = Snapshots(attempt.run.path.parent)
        self._edits = Edits(workspace.snapshot, workspace.root, shared_paths(job))
        self._code_folders = code_folders(workspace.snapshot, workspace.root, shared_paths(job))
        self._edited = self._edits.news()
        self._bypasses = Bypasses(job, workspace, self._code_folders)
        self._held = contextlib.ExitStack()
        self._folder: Path | None = None
        self._namespace: str | None = None
        self._is_watching = False
        self._exposed: set[str] = set()  # edited while the job ran, with no mount over them

    def check(self, *, has_mounts: bool) -> None:
        """Before the job starts."""
        self._bypasses.check_folders()
        if self._edited and not has_mounts and (way := self._bypasses.way_to(self._edited)):
            raise UserError(
                f"the job could run your later edits of {first_few(self._edited)} in place of its recorded "
                f"code, since {way}. Or run today's code, with --code current."
            )

    def hook_variables(self, env: dict[str, str]) -> dict[str, str]:
        """For `python_hook/startup.sh` and `runyard_project.py`."""
        listing = Path(env[WATCH_VARIABLE], "code-folders")
        if not listing.exists():
            listing.write_bytes(os.fsencode("".join(f"{folder}\n" for folder in self._code_folders)))
        users_own = env.get("BASH_ENV", "")
        return {
            "RUNYARD_PROJECT_FOLDERS": str(listing),
            "RUNYARD_PROJECT_BASH_ENV": "" if users_own.endswith("python_hook/startup.sh") else users_own,
            "BASH_ENV": _STARTUP,
        }

    def binds(self) -> dict[Path, Path]:
        """For a container: the recorded files that its runtime must show, by where."""
        return {self._root / name: self._recorded(name) for name in self._edited}

    def watch(self, namespace: str | None) -> None:
        """From before the node's first process until `close`."""
        if self._is_watching:
            return
        self._is_watching, self._namespace = True, namespace
        if namespace is not None and self._edited and (problem := self._mount(self._edited)):
            raise RunyardError(f"could not hide the edit of {first_few(self._edited)}: {problem}")
        ended = threading.Event()
        watcher = threading.Thread(target=self._look_until, args=(ended.wait,), daemon=True)
        watcher.start()
        self._held.callback(watcher.join, _LOOK_SECONDS)  # a file system may hang
        self._held.callback(ended.set)

    def close(self) -> list[str]:
        """Returns the files whose edits the job may have run."""
        self._held.close()
        if self._is_watching:
            last = self._edits.news()
            self._exposed.update(filter(self._bypasses.naming, last) if self._namespace else last)
        exposed = sorted(self._exposed)
        return exposed if exposed and self._bypasses.way_to(exposed) else []

    def stale_read(self, say: Callable[[str], None]) -> str | None:
        """After the job: why it has failed, if it took an original for a file that it wrote."""
        named = self._bypasses.data_paths()
        files = written_files(self._run) if named else []
        stale = next((file for file in files if self._is_stale(file, named)), None)
        if stale is None:
            return None
        doubt = (
            f"the job wrote its own {stale.path}, and may have read the project's older one through an "
            "absolute path. Use a relative path in both places, or list the file under `shared`"
        )
        if self._bypasses.is_led_back():
            return doubt
        say(f"warning: {doubt}.")  # it may mean to, as when it starts from those weights
        return None

    def _is_stale(self, file: WrittenFile, named: set[str]) -> bool:
        original = os.path.normpath(os.path.join(self._directory, file.path))
        inside = original.removeprefix(str(self._root))
        is_named = inside != original and any(fnmatchcase(f"{inside}/", f"{path}/*") for path in named)
        with contextlib.suppress(OSError):
            return is_named and os.path.isfile(original) and not filecmp.cmp(original, file.location, False)
        return False

    def _look_until(self, has_ended: Callable[[float], bool]) -> None:
        rest = _LOOK_SECONDS
        while not has_ended(rest):
            began = time.monotonic()
            news = self._edits.news()
            rest = max(_LOOK_SECONDS, _REST * (time.monotonic() - began) * (not news))
            # The job itself may have written a file that it names, and a mount would undo that.
            others = [name for name in news if self._namespace and not self._bypasses.naming(name)]
            hidden = others if others and not self._mount(others) else []
            self._exposed.update({*news} - {*hidden})

    def _mount(self, names: list[str]) -> str:
        """Returns what went wrong, if anything did."""
        try:
            pairs = [(str(self._recorded(name)), str(self._root / name)) for name in names]
        except (RunyardError, OSError) as error:
            return str(error)
        command = [*sandbox.STEP, "cover", str(self._namespace)]
        step = subprocess.run(command, input=marshal.dumps(pairs), capture_output=True, process_group=0)
        return (os.fsdecode(step.stderr).strip() or "it was killed") if step.returncode else ""

    def _recorded(self, name: str) -> Path:
        if self._folder is None:
            self._folder = Path(self._held.enter_context(tempfile.TemporaryDirectory("", "runyard-")))
        path, entry = self._folder / name, self._workspace.snapshot.files.get(name)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._store.content(entry, self._root / name) if entry else _NOT_RECORDED)
            path.chmod(0o500 if entry and entry.executable else 0o400)
            # Python trusts a compiled file by its source's size and time, and shares it with the user's own.
            moment = int(entry.sha256[:7], 16) + 10**9 if entry else 0
            os.utime(path, (moment, moment))
        return path
