"""Plans how a working folder shows what its snapshot leaves out: data, neighbours, and where links lead.

No count in this file decides whether an original is safe. A folder that is too large to be mirrored entry by
entry is linked whole, and then a write in it fails.
"""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from runyard.base.errors import UserError
from runyard.launch.project.scan import holds_tooling
from runyard.store.run_files import Isolation
from runyard.store.snapshots import Snapshot

_SEARCHED_IN_DATA = 200_000  # entries that are looked through for links
_SEARCHED_IN_NEIGHBOURS = 2000
_MAX_NEIGHBOURS = 5000
_MAX_FAR_NEIGHBOURS = 300  # in each folder above the project's parent
_MIRRORED_ENTRIES = 2000
_COPIED_ENTRIES = 100_000
_SYSTEM = {
    Path("/", name)
    for name in "bin boot dev etc home lib lib32 lib64 libx32 opt proc root run sbin sys tmp usr var".split()
}


@dataclass(frozen=True)
class Surroundings:
    """Absolute paths of originals."""

    root: Path  # the project, with no link in its path
    snapshot: Snapshot
    top: Path  # the highest folder that the working folder has a place for
    mirror_of: Callable[[Path], Path]
    named: list[Path]  # by the job, through relative paths
    absolute: list[Path]  # and through absolute ones
    shared: list[Path]
    deleted: set[Path]  # by the job, in earlier attempts
    runyards: list[Path]  # the home and the cache
    given: dict[Path, Path]  # where the files that its needs wrote are, by where the job looks for them


@dataclass
class Overlay:
    """The last four are relative to `lower`, and make layers between it and `upper`."""

    lower: Path
    upper: Path
    hidden: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    given: dict[str, Path] = field(default_factory=dict)


@dataclass
class Attachments:
    """The first three are by their places in the working folder."""

    folders: dict[Path, Path] = field(default_factory=dict)  # their originals, outer ones first
    links: dict[Path, str] = field(default_factory=dict)  # their targets
    copies: dict[Path, Path] = field(default_factory=dict)  # their originals
    overlays: list[Overlay] = field(default_factory=list)
    read_only: dict[str, Path] = field(default_factory=dict)  # the originals behind the links' targets
    linked: list[Path] = field(default_factory=list)  # all that a write through a link could reach


def plan_attachments(
    around: Surroundings, isolation: Isolation, view: Path | None, *, looks_far: bool
) -> Attachments:
    """`view` is where the job will see `/` read-only. Without one, links lead to the originals.

    `looks_far` adds the neighbours of every folder above the project, named or not.
    """
    return _Planner(around, isolation, view).plan(looks_far)


class _Planner:
    def __init__(self, around: Surroundings, isolation: Isolation, view: Path | None) -> None:
        self._around, self._isolation, self._view = around, isolation, view
        root, snapshot = around.root, around.snapshot
        self._attachments = Attachments()
        self._code_folders = {root, *(root / folder for folder in snapshot.folders)}
        self._code = {*self._code_folders, *(root / path for path in (*snapshot.files, *snapshot.links))}
        self._wanted: set[Path] = set()  # shown with all that they hold
        self._far: set[Path] = set()  # likewise, but worth no mount and no mirror of their own
        self._aliases: dict[Path, Path] = {}  # links that must be made again, and where they end
        self._foreign: list[Path] = []  # folders of another owner or group
        self._spine: dict[Path, set[Path]] = {}  # folders on the way to any of these, and their next steps
        self._unopened: collections.deque[Path] = collections.deque()
        self._holds_mounts = _folders_with_mounts() if isolation == "overlay" else set()

    def plan(self, looks_far: bool) -> Attachments:
        around = self._around
        self._survey()
        for folder in around.root.parents[1:] if looks_far else ():
            self._far.update(self._neighbours(folder, _MAX_FAR_NEIGHBOURS))
        # One file that the job names must not have a crowded folder around it mirrored.
        outermost = [
            path
            for path in self._wanted
            if self._wanted.isdisjoint(path.parents)
            or not set(around.runyards).isdisjoint([path, *path.parents])
        ]
        for path in (
            *self._code_folders,
            *outermost,
            *self._far,
            *self._aliases,
            *around.shared,
            *around.given,
        ):
            while path != path.parent and path not in (steps := self._spine.setdefault(path.parent, set())):
                steps.add(path)
                path = path.parent
        self._spine.setdefault(around.root, set())
        for path in around.shared:
            self._link(path, str(path))
        for name, target in around.snapshot.links.items():
            if os.path.isabs(target):
                self._link(around.root / name, self._way_to(around.root / name))
        self._place(around.top, is_whole=False)
        self._open_folders()
        # A link that the job has renamed still leads to its original.
        self._attachments.linked += [path for path in around.deleted if os.path.isdir(path)]
        return self._attachments

    def _survey(self) -> None:
        around, root = self._around, self._around.root
        data = [root / path for path in around.snapshot.data]
        named = [path for path in around.named if path not in self._code]
        tooling = [root / path for path in around.snapshot.linked]
        if self._isolation == "copies":  # a repository's history is not worth a copy for each run
            tooling = [path for path in tooling if not path.is_dir() or holds_tooling(str(path))]
        targets = [
            self._alias(root / name, Path(target))
            for name, target in around.snapshot.links.items()
            if os.path.isabs(target)
        ]
        targets = [path for path in targets if path not in self._code]
        self._search(self._want([*data, *named, *targets]), _SEARCHED_IN_DATA)
        personal = [path for path in self._want(tooling) if not path.name.startswith(".")]
        self._search(personal, _SEARCHED_IN_NEIGHBOURS)
        if self._isolation == "copies":
            return
        self._search(self._want(self._neighbours(root.parent, _MAX_NEIGHBOURS)), _SEARCHED_IN_NEIGHBOURS)

    def _neighbours(self, folder: Path, limit: int) -> list[Path]:
        entries = _entries(folder, limit + 1) if folder.is_relative_to(self._around.top) else []
        paths = [Path(entry.path) for entry in entries if entry.name.isprintable() and len(entries) <= limit]
        if self._isolation == "landlock":  # which cannot tell an absolute path from a relative one
            paths = [
                path
                for path in paths
                if not path.name.startswith(".")
                and not any(_real(used).is_relative_to(_real(path)) for used in self._around.absolute)
            ]
        return [
            path
            for path in paths
            if path not in _SYSTEM
            and path not in self._around.runyards
            and not self._around.root.is_relative_to(path)
        ]

    def _want(self, paths: Iterable[Path]) -> list[Path]:
        """Returns the folders that are new among them."""
        folders = []
        for path in paths:
            path = _real(path.parent) / path.name
            if path in self._wanted or self._is_shared(path) or not os.path.lexists(path):
                continue
            if self._around.root.is_relative_to(path) or _is_kernels(path):
                continue
            self._wanted.add(path)
            if path.is_symlink():
                target = self._alias(path, path)
                folders += [] if target in self._code else self._want([target])
            elif os.path.isdir(path):
                folders.append(path)
        return folders

    def _alias(self, link: Path, target: Path) -> Path:
        self._aliases[link] = _real(target)
        return self._aliases[link]

    def _search(self, tops: list[Path], budget: int) -> None:
        """Find the links that would lead a write out of the working folder, nearest first."""
        waiting, own = collections.deque(tops), (os.geteuid(), os.getegid())
        while waiting and budget > 0:
            folder = waiting.popleft()
            if folder in self._around.runyards or self._is_shared(folder) or holds_tooling(str(folder)):
                continue
            with contextlib.suppress(OSError):
                status = folder.stat()
                if (status.st_uid, status.st_gid) != own and os.access(folder, os.R_OK | os.X_OK):
                    self._foreign.append(folder)
            entries = _entries(folder, budget)
            budget -= len(entries) + 1
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and entry.name != ".git":
                    waiting.append(Path(entry.path))
                elif entry.is_symlink():
                    link, text = Path(entry.path), os.readlink(entry.path)
                    target = _real(link)
                    if os.path.isabs(text) or str(target) != os.path.normpath(folder / text):
                        self._aliases[link] = target
                    if target not in self._code and self._wanted.isdisjoint(target.parents):
                        waiting += self._want([target])

    def _place(self, path: Path, *, is_whole: bool) -> None:
        around = self._around
        if path in around.shared or around.mirror_of(path) in self._attachments.links:
            return
        if path in around.deleted and path not in self._code_folders and path not in around.given:
            return
        if path in around.given:
            self._give(path, around.given[path])
        elif path in self._aliases:
            self._link(path, self._way_to(path))
        elif self._fits_overlay(path):
            self._overlay(path)
        elif path in self._spine or path in self._code_folders:
            self._open(path, is_whole=is_whole or path in self._wanted or path in self._far)
        elif path in self._far or path.is_symlink() or not os.path.isdir(path):
            self._attach(path)
        else:
            self._unopened.append(path)

    def _open(self, folder: Path, *, is_whole: bool) -> None:
        """Make it a real folder, so that what the job adds to it is the run's own."""
        self._make_folder(folder)
        inner = set(self._spine.get(folder, ()))
        if is_whole:
            inner |= {Path(entry.path) for entry in _entries(folder)} - set(self._around.runyards)
        for path in sorted(inner):
            self._place(path, is_whole=is_whole)

    def _open_folders(self) -> None:
        """As many as the budget allows: what the job names, the project's, then its neighbours'."""
        around, copies = self._around, self._isolation == "copies"
        budget = _COPIED_ENTRIES if copies else _MIRRORED_ENTRIES
        named = {folder for path in around.named for folder in (path, *path.parents)}
        tops = sorted(self._unopened, key=lambda path: path not in named)
        for is_first in (True, False):
            self._unopened.clear()
            self._unopened += [
                path for path in tops if is_first == (path in named or around.root in path.parents)
            ]
            while self._unopened:
                folder = self._unopened.popleft()
                is_tooling = holds_tooling(str(folder)) or (folder.name.startswith(".") and not copies)
                if is_tooling or not os.access(folder, os.R_OK | os.X_OK):
                    self._link_whole(folder)
                elif (size := len(_entries(folder, budget + 1))) <= budget:
                    budget -= size
                    self._open(folder, is_whole=True)
                elif copies:
                    raise too_much_to_copy(folder, around.root)
                else:
                    self._link_whole(folder)

    def _attach(self, path: Path) -> None:
        if self._isolation != "copies":
            self._link_whole(path)
        elif os.path.isfile(path) and os.access(path, os.R_OK):
            self._attachments.copies[self._around.mirror_of(path)] = path
        elif path.is_symlink():
            self._link(path, self._way_to(path))

    def _give(self, path: Path, source: Path) -> None:
        if self._isolation == "copies":
            self._attachments.copies[self._around.mirror_of(path)] = source
            return
        home, target = self._around.runyards[0], f"{self._view or ''}{source}"
        if (its_run := home / source.relative_to(home).parts[0]) not in self._attachments.linked:
            self._attachments.linked.append(its_run)
        self._attachments.read_only[target] = source
        self._link(path, target)

    def _link_whole(self, path: Path) -> None:
        self._link(path, self._seen_at(_real(path) if path.is_symlink() else path))

    def _seen_at(self, path: Path) -> str:
        self._attachments.linked.append(path)
        target = f"{self._view or ''}{path}"
        self._attachments.read_only[target] = path
        return target

    def _way_to(self, link: Path) -> str:
        """What a link must say for it to end inside the working folder."""
        target, around = self._aliases.get(link) or _real(link), self._around
        if self._is_shared(target) or _is_kernels(target):
            return str(target)
        if not target.is_relative_to(around.top):
            return self._seen_at(target)
        return os.path.relpath(around.mirror_of(target), around.mirror_of(link.parent))

    def _link(self, path: Path, target: str) -> None:
        if path.is_relative_to(self._around.top):
            self._make_folder(path.parent)
            self._attachments.links[self._around.mirror_of(path)] = target

    def _make_folder(self, folder: Path) -> None:
        if (mirror := self._around.mirror_of(folder)) not in self._attachments.folders:
            if folder != self._around.top:
                self._make_folder(folder.parent)
            self._attachments.folders[mirror] = folder

    def _fits_overlay(self, folder: Path) -> bool:
        """The kernel shows no mount through an overlay, so each file system gets one of its own."""
        around = self._around
        if self._isolation != "overlay" or folder in self._holds_mounts or not os.path.isdir(folder):
            return False
        if folder in around.root.parents:  # a project that has moved keeps its old name in the run
            inner = around.mirror_of(around.root).relative_to(around.mirror_of(folder))
            return inner == around.root.relative_to(folder)
        return not folder.is_symlink() and (folder not in self._far or folder in self._spine)

    def _overlay(self, lower: Path) -> None:
        around = self._around
        self._make_folder(lower)

        def inside(paths: Iterable[Path]) -> list[Path]:
            return [path for path in paths if lower in path.parents]

        hidden = {
            path for path in inside(around.runyards) if path not in self._spine and path not in self._wanted
        }
        hidden.update(inside(around.deleted))
        if around.root.is_relative_to(lower) or lower in self._code_folders:
            hidden.update(self._not_data(lower if lower in self._code_folders else around.root))

        def shown(paths: Iterable[Path]) -> list[Path]:
            return [path for path in inside(paths) if path not in hidden and hidden.isdisjoint(path.parents)]

        self._attachments.overlays.append(
            Overlay(
                lower,
                around.mirror_of(lower),
                hidden=[str(path.relative_to(lower)) for path in hidden if hidden.isdisjoint(path.parents)],
                links={str(link.relative_to(lower)): self._way_to(link) for link in shown(self._aliases)},
                folders=[str(folder.relative_to(lower)) for folder in shown(self._foreign)],
                given={str(path.relative_to(lower)): around.given[path] for path in inside(around.given)},
            )
        )

    def _not_data(self, folder: Path) -> Iterable[Path]:
        """Today's code, of which the job must see none: it has the recorded code."""
        if folder in self._wanted:
            return
        for entry in _entries(folder):
            path = Path(entry.path)
            if path in self._wanted:
                continue
            if not self._leads_to_data(path):
                yield path
            elif path in self._code_folders:
                yield from self._not_data(path)

    def _leads_to_data(self, folder: Path) -> bool:
        steps = self._spine.get(folder, ())
        return any(path in self._wanted or self._leads_to_data(path) for path in steps)

    def _is_shared(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self._around.shared)


def too_much_to_copy(path: Path, root: Path) -> UserError:
    name = os.path.relpath(path, root)
    return UserError(
        f"this machine has no user namespaces, Landlock or reflinks to protect {name} from the job, and it "
        f"is too much to copy. Let runs use it in place with `shared: [{name}]`, or run with --in-place."
    )


def _is_kernels(path: Path) -> bool:
    return path.parts[1:2] in (("dev",), ("proc",), ("sys",)) and not path.is_relative_to("/dev/shm")


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _entries(folder: Path, limit: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(itertools.islice(entries, limit))
    except OSError:
        return []


def _folders_with_mounts() -> set[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    points = (line.split(b" ")[4].decode("unicode_escape").encode("latin-1") for line in lines)
    return {folder for point in points for folder in Path(os.fsdecode(point)).parents}
