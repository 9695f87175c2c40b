"""Keeps what a job writes through relative paths from the originals, by the best means at hand.

`overlay` needs one node and a home on a local disk, so NFS, several nodes and containers get `links`. There
any program may replace or delete a left-out file, and past 2,000 entries a folder is read-only as a whole.
Under `landlock`, absolute paths into a neighbour, the project's or its data's, are read-only unless the
command names it. Under `copies`, the caches of tools are absent unless the command names them.
"""

import contextlib
import marshal
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import get_args

import msgspec

from runyard.base.errors import RunyardError, UserError
from runyard.base.files import remove_tree
from runyard.launch.job import sandbox
from runyard.launch.project.fingerprints import named_paths
from runyard.launch.project.originals import SEARCHED_VIEW, WHOLE_VIEW, Attachments, Overlay, plan_attachments
from runyard.launch.project.workspace import Workspace, shared_paths
from runyard.spec.job import Job
from runyard.spec.template import command_of, env_of, words_of
from runyard.store.run import Attempt
from runyard.store.run_files import Isolation, WorkFolder

ISOLATION_VARIABLE = "RUNYARD_ISOLATION"
_SCRATCH = "overlay"  # in an attempt's folder, for the kernel
_MOUNTS_LENGTH = 110_000  # Apptainer and Pyxis list them in one string, of which Linux takes 128 kB
_MEANS: tuple[Isolation, ...] = get_args(Isolation)
_SEPARATORS = str.maketrans(dict.fromkeys("=,:;'\"()<>|&\n\t", " "))


class _Unavailable(RunyardError):
    pass


def means_for(job: Job) -> tuple[Isolation, ...]:
    """In the order in which they are tried. The user may say where to begin."""
    first = job.env.get(ISOLATION_VARIABLE) or os.environ.get(ISOLATION_VARIABLE) or _MEANS[0]
    if first not in _MEANS:
        raise UserError(f"{ISOLATION_VARIABLE} must be one of {', '.join(_MEANS)}, not {first!r}.")
    return _MEANS[_MEANS.index(first) :]


class Isolator:
    """One on each node. Node 0 calls `lead`, which also chooses the means for the others."""

    def __init__(self, workspace: Workspace, attempt: Attempt, job: Job, needed: list[Path]) -> None:
        """`needed` are other runs' folders, which the job may only read."""
        self._workspace, self._attempt, self._job, self._needed = workspace, attempt, job, needed
        self._viewed: list[Path] = []
        self._is_container = job.image is not None and bool(attempt.request().target.container)
        self._mounts = attempt.run.path / "mounts"  # empty but for the job, in its own namespace
        self._view, self._searched_view = self._mounts / WHOLE_VIEW, self._mounts / SEARCHED_VIEW
        self._shared = shared_paths(job)
        self._held = contextlib.ExitStack()
        self._step: list[str] | None = None
        self._variables: dict[str, str] = {}

    def lead(self, revealed: dict[str, bytes], given: dict[Path, Path]) -> None:
        for earlier in self._attempt.run.attempts():
            remove_tree(earlier.path / _SCRATCH)  # one that was killed may have left half a copy there
        for path in self._shared:
            if self._workspace.root.is_relative_to(path) or Path(self._job.directory).is_relative_to(path):
                raise UserError(f"`shared` names {path}, which holds the job's own folder; use --in-place.")
            if not os.path.lexists(path):
                os.makedirs(path, exist_ok=True)
        for isolation in filter(self._may_work, means_for(self._job)):
            self._workspace.make_room_for(given)
            attachments = self._plan(isolation, given)
            try:
                self._workspace.attach_excluded(attachments, isolation, revealed)
                self._set_up(attachments.overlays)
                return
            except _Unavailable:
                self._held.close()
                self._variables.clear()
            self._workspace.detach_excluded()
            self._workspace.fill(self._shared)

    @property
    def has_mounts(self) -> bool:
        return self._workspace.isolation in ("overlay", "links")

    @property
    def namespace(self) -> str | None:
        """For `sandbox.py`, after `wrap`. A container's is not ours to enter."""
        return self._step[-1] if self._step and self.has_mounts else None

    def hook_variables(self) -> dict[str, str]:
        """For `python_hook/runyard_writes.py`, where originals are attached as links."""
        if self._workspace.isolation not in ("links", "landlock"):
            return {}
        return {"RUNYARD_PROJECT_ATTACHMENTS": str(WorkFolder(self._attempt.run.path.resolve()).state_path)}

    def wrap(self, argv: list[str], cwd: Path, env: dict[str, str], rank: int) -> list[str]:
        """The arguments that run `argv` with its writes kept private. `env` gets what that needs."""
        if self._step is None:
            try:
                self._set_up([])
            except _Unavailable as error:
                raise RunyardError(
                    f"this node cannot protect the project as node 0 does ({error}). "
                    f"Set {ISOLATION_VARIABLE} to a method that all nodes have: {', '.join(_MEANS[2:])}."
                ) from None
        env |= self._variables
        return [*self._step, str(cwd), str(self._attempt.failure_of(rank)), *argv] if self._step else argv

    def view_of(self, path: Path) -> Path | None:
        """Where the job sees `path` read-only, if its means can show it so."""
        if self._workspace.isolation != "copies" and any(map(path.is_relative_to, self._needed)):
            return path
        if any(path.is_relative_to(os.path.realpath(shared)) for shared in self._shared):
            return path
        if self._workspace.isolation not in ("overlay", "links"):
            return None
        self._viewed.append(path)
        return self._view / path.relative_to("/")

    def read_only_binds(self, scratch: Path) -> dict[Path, Path]:
        """For a container: what its runtime must show, by where. `scratch` is this node's own."""
        if not self._is_container or self._workspace.isolation != "links":
            return {}
        searched, layout = self._workspace.attached.guarded, scratch / SEARCHED_VIEW
        if sum(len(f"{path}:{self._searched_view}{path}:ro,") for path in searched) > _MOUNTS_LENGTH:
            raise _too_many_mounts(searched, Path(os.path.realpath(self._job.directory)))
        if not layout.exists():
            layout.mkdir()
            sandbox.lay_out(str(layout), searched, self._mirrors())
        binds = {self._view / path.relative_to("/"): path for path in self._viewed}
        for place, path in (binds | {self._searched_view: layout}).items():  # Docker would make them as root
            place.parent.mkdir(parents=True, exist_ok=True)
            place.mkdir(exist_ok=True) if path.is_dir() else place.touch()
        binds |= {self._searched_view / path[1:]: Path(path) for path in searched if os.path.exists(path)}
        return binds | {self._searched_view: layout} | {path: path for path in self._read_only_in_place()}

    def close(self) -> None:
        self._held.close()

    def _may_work(self, isolation: Isolation) -> bool:
        if isolation == "copies":
            return True
        if self._is_container:  # its runtime, which may be a daemon, would not be inside our namespace
            return isolation == "links"
        if sys.platform != "linux":
            return False
        if isolation == "landlock":  # which forbids bubblewrap its mounts
            return sandbox.has_landlock() and not self._job.mounts
        # Two kernels cannot share an overlay.
        return isolation == "links" or (self._job.resources.nodes == 1 and sandbox.can_seal())

    def _read_only_in_place(self) -> list[Path]:
        return [*self._needed, *map(Path, self._workspace.attached.ends)]

    def _mirrors(self) -> dict[str, str]:
        """For `sandbox.lay_out`."""
        root, project = self._workspace.root.resolve(), self._workspace.project
        nearest_folders = set(map(os.path.dirname, self._workspace.attached.guarded))
        folders = {folder for name in nearest_folders for folder in (Path(name), *Path(name).parents)}
        return {str(folder): os.path.normpath(project / os.path.relpath(folder, root)) for folder in folders}

    def _can_seal(self, isolation: Isolation | None) -> bool:
        return isolation in ("overlay", "links") and not self._is_container and sandbox.can_seal()

    def _plan(self, isolation: Isolation, given: dict[Path, Path]) -> Attachments:
        job = self._job
        text = " ".join(["", *words_of(command_of(job)), *env_of(job).values(), str(job.config), ""])
        named = named_paths(job)
        text = text.translate(_SEPARATORS).replace("/ ", " ")
        absolute = [path for path in named if f" {path} " in text]
        absolute += [word for word in text.split() if word.startswith("/")]  # what it has yet to write
        inputs = [os.path.normpath(os.path.join(job.directory, path)) for path in job.inputs or ()]
        programs = [word for word in words_of(command_of(job))[:1] if "/" in word and not os.path.isabs(word)]
        inputs += [os.path.normpath(os.path.join(job.directory, program)) for program in programs]
        relative = [path for path in (*named, *inputs) if path not in absolute and os.path.lexists(path)]
        around = self._workspace.surroundings(job.directory, relative, absolute, self._shared, given)
        views = self._mounts if isolation in ("overlay", "links") else None
        return plan_attachments(around, isolation, views, can_seal=self._can_seal(isolation))

    def _set_up(self, overlays: list[Overlay]) -> None:
        isolation = self._workspace.isolation
        if isolation == "copies" or self._is_container:
            self._step = []
        elif isolation == "landlock":
            self._step = [*sandbox.STEP, "confine", self._tried_rules()]
        else:
            self._step = [*sandbox.STEP, "enter", *self._make_namespace(overlays)]

    def _make_namespace(self, overlays: list[Overlay]) -> list[str]:
        """All ranks of a node enter the same one. It lasts as long as this process holds it open."""
        self._mounts.mkdir(exist_ok=True)
        scratch = self._attempt.path / _SCRATCH
        if overlays:
            self._held.callback(remove_tree, scratch)
        # The job may have put a file or a link where a folder was.
        overlays = [one for one in overlays if one.upper.is_dir() and not one.upper.is_symlink()]
        attached = self._workspace.attached
        plan = {
            "mounts": self._mounts,
            "view": self._view,
            "followed": attached.followed if self._can_seal(attached.isolation) else None,
            "searched_view": self._searched_view,
            "searched": attached.guarded,
            "mirrors": self._mirrors(),
            "scratch": scratch,
            "overlays": overlays,
            "needed": self._read_only_in_place(),
        }
        with subprocess.Popen(
            [*sandbox.STEP, "mount"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as helper:
            assert helper.stdin is not None and helper.stdout is not None
            kinds = helper.stdout.readline().decode().split()
            if kinds[:1] != ["unshared"]:
                raise _Unavailable(" ".join(kinds))
            try:
                if "user" in kinds:
                    _keep_identity(helper.pid)
                held = [os.open(f"/proc/{helper.pid}/ns/{kind}", os.O_RDONLY) for kind in kinds[1:]]
            except OSError as error:
                raise _Unavailable(str(error)) from None
            for descriptor in held:
                self._held.callback(os.close, descriptor)
            said = helper.communicate(marshal.dumps(msgspec.to_builtins(plan, enc_hook=str)))[0]
        if helper.returncode:
            raise _Unavailable(said.decode(errors="replace").strip())
        return [",".join(f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in held)]

    def _tried_rules(self) -> str:
        from runyard.launch.job.attribute_guard import knows_processor

        if not knows_processor():
            raise _Unavailable(f"seccomp's numbers for {os.uname().machine} are not known")
        rules = self._write_rules()
        trial = subprocess.run(
            [*sandbox.STEP, "try", rules, self._attempt.path], capture_output=True, start_new_session=True
        )
        if trial.returncode:
            raise _Unavailable(trial.stderr.decode(errors="replace").strip())
        return rules

    def _write_rules(self) -> str:
        """Landlock takes what is allowed, so that is everything beside the way to each original."""
        from runyard.launch.job.attribute_guard import guard_attributes

        home = self._attempt.run.path.parent.resolve()
        attached = self._workspace.attached
        linked = map(Path, (*attached.read_only.values(), *attached.guarded))
        guarded = {self._workspace.root.resolve(), *linked, *self._needed}
        above = {folder for path in guarded for folder in path.parents}
        above = {folder for folder in above if guarded.isdisjoint([folder, *folder.parents])}
        if Path(tempfile.gettempdir()).resolve() in above:
            self._variables["TMPDIR"] = self._held.enter_context(tempfile.TemporaryDirectory("", "runyard-"))
        allowed = [self._attempt.run.path, *map(Path, self._shared)]
        if not any(home in path.parents for path in guarded):
            allowed.append(home)
        is_guarded = dict.fromkeys(map(str, guarded), True) | dict.fromkeys(
            map(os.path.realpath, allowed), False
        )
        for folder in above:
            with contextlib.suppress(OSError):
                beside = (path for path in folder.iterdir() if not path.is_symlink())
                allowed += [path for path in beside if path not in above and path not in guarded]
        rules = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        rules.write(marshal.dumps((list(map(str, allowed)), guard_attributes(is_guarded, self._held))))
        rules.flush()
        return f"/proc/{os.getpid()}/fd/{rules.fileno()}"


def _too_many_mounts(paths: list[str], start: Path) -> UserError:
    counts = Counter(folder for path in paths for folder in Path(path).parents)
    folder = max(counts, key=lambda one: (counts[one] > len(paths) / 2, len(one.parts)))
    name = os.path.relpath(folder, start)
    remedy = "run with --in-place" if start.is_relative_to(folder) else f"add `shared: [{name}]`"
    return UserError(
        f"links lead out of {folder}, so a container would need a mount for each of its other entries, and "
        f"{len(paths):,} are too many. Move those into a folder without such links, or {remedy}."
    )


def _keep_identity(pid: int) -> None:
    """In its user namespace a job has its own ids; root has all that it had, and so keeps its powers."""
    for kind, own in (("uid", os.geteuid()), ("gid", os.getegid())):
        path = Path(f"/proc/{pid}/{kind}_map")
        ranges = [line.split() for line in Path(f"/proc/self/{kind}_map").read_text().splitlines()]
        try:
            path.write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        except OSError:
            if kind == "gid":
                Path(f"/proc/{pid}/setgroups").write_text("deny")
            path.write_text(f"{own} {own} 1")
