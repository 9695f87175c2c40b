"""Finds the originals that a working folder shows, and the links among them that would lead a write outside.

A folder is either searched in full, or sealed: shown through a mount that follows no link. Where the kernel
cannot seal it, it is left out. So a count decides only whether links work, never whether an original is safe.
"""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from runyard.launch.project.listings import Listings
from runyard.launch.project.mentions import mentioned_absolute_paths
from runyard.launch.project.personal_files import is_home_or_above
from runyard.launch.project.scan import holds_tooling
from runyard.store.run_files import Isolation
from runyard.store.snapshots import Snapshot

# The effort of a search is counted in entries.
_FOLDER_EFFORT = 100
_EFFORT_FOR_DATA = 10_000_000  # for each folder that the job is known to use
_EFFORT_FOR_NEIGHBOURS = 100_000  # for all others together
_MAX_NEIGHBOURS = 5000
_MAX_FAR_NEIGHBOURS = 300  # in each folder above the project's parent
_MAX_FOREIGN = 10_000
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
    mentioned: list[Path]  # by its code
    absolute: list[Path]  # that the job names through absolute paths
    shared: list[Path]
    deleted: set[Path]  # by the job, in earlier attempts
    runyards: list[Path]  # the home and the cache
    given: dict[Path, Path]  # where the files that its needs wrote are, by where the job looks for them

    def is_shared(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self.shared)


@dataclass
class _Effort:
    left: int | None
    per_link: int = 0  # making one again takes as long as listing a folder, but data may be nothing but links


class Survey:
    def __init__(self, around: Surroundings, isolation: Isolation, *, can_seal: bool) -> None:
        self._around, self._isolation, self.can_seal = around, isolation, can_seal
        self._may_show_unsearched = can_seal or isolation == "copies"  # in a copy, every link is made again
        root, snapshot = around.root, around.snapshot
        self.listings = Listings(root)
        self.code_folders = {root, *(root / folder for folder in snapshot.folders)}
        self.code = {*self.code_folders, *(root / path for path in (*snapshot.files, *snapshot.links))}
        self.wanted: set[Path] = set()  # shown with all that they hold
        self.far: set[Path] = set()  # likewise, but sealed, and worth no mount and no mirror of their own
        self.aliases: dict[Path, Path] = {}  # links that must be made again, and where they end
        self.foreign: list[Path] = []  # folders of another owner or group
        self.searched: dict[str, bool] = {}  # folders that were, in full, and folders that were not
        self.with_links: set[str] = set()  # searched folders with a link at any depth
        self._runyards = set(map(str, around.runyards))
        self._shared = set(map(str, around.shared))
        self._real_folders: dict[str, Path] = {}
        self._survey()
        self.listings.save()

    def is_searched(self, path: Path) -> bool:
        return nearest(self.searched, str(path))

    def limit_of(self, folder: Path) -> int:
        """A folder above the project with more entries than this shows only what the job is known to use."""
        is_mounted_singly = self._isolation == "links" and not self.can_seal
        is_near = folder == self._around.root.parent and not is_mounted_singly
        return _MAX_NEIGHBOURS if is_near else _MAX_FAR_NEIGHBOURS

    def keeps_its_links(self, top: Path) -> bool:
        """Whether no link leads out of a folder, of which the job is shown only a part."""
        if top in self._around.root.parents or is_home_or_above(top):
            return False
        waiting, effort = [str(top)], _EFFORT_FOR_DATA
        while waiting:
            folder = waiting.pop()
            listing = None if folder in self._runyards else self.listings.of(folder, effort)
            if listing is None or any(_leading_out(str(top), folder, listing.links)):
                return False
            effort -= listing.size + _FOLDER_EFFORT
            waiting += (f"{folder}/{name}" for name in listing.folders)
        return True

    def beside(self, folders: list[Path]) -> list[Path]:
        """The neighbours of these and of the project, but for those whose absolute path the job has."""
        around = self._around
        above = {folder.parent for folder in (around.root, *folders)}
        found = self._fit_to_show([real(path) for folder in above for path in self._neighbours(folder)])
        values = [value for name, value in os.environ.items() if name not in ("PWD", "OLDPWD", "_")]
        values += mentioned_absolute_paths(around.snapshot, around.mirror_of(around.root))
        named = [real(Path(value)) for value in values if os.path.isabs(value)]
        kept = {folder for path in (*named, *around.runyards) for folder in (path, *path.parents)}
        return [path for path in found if path not in kept and not is_kernels(path)]

    def _survey(self) -> None:
        around, root, copies = self._around, self._around.root, self._isolation == "copies"
        tooling = [root / path for path in around.snapshot.linked]
        if copies:  # a repository's history is not worth a copy for each run
            tooling = [path for path in tooling if not path.is_dir() or holds_tooling(str(path))]
        # What else a user's home folder holds is no more the project's than a neighbour is.
        tooling, personal = ([], tooling) if is_home_or_above(root) else (tooling, [])
        used = [*(root / path for path in around.snapshot.data), *tooling]
        for name, target in around.snapshot.links.items():
            if os.path.isabs(target):
                self.aliases[root / name] = real(Path(target))
                used += {self.aliases[root / name]} - self.code
        mentioned = [] if copies else self._fit_to_show(around.mentioned)
        used += [self._whole_of(path) for path in (*around.named, *mentioned) if path not in self.code]
        for path in used:
            self._show(path, _Effort(_EFFORT_FOR_DATA if self._may_show_unsearched else None))
        neighbours = [*personal, *([] if copies else self._neighbours(root.parent))]
        share = _EFFORT_FOR_NEIGHBOURS // max(1, sum(map(os.path.isdir, neighbours)))
        for path in neighbours:
            self._show(path, _Effort(share, per_link=_FOLDER_EFFORT))
        for folder in root.parents[1:] if self.can_seal else ():
            self.far.update(self._neighbours(folder))

    def _whole_of(self, path: Path) -> Path:
        """What must be there for a job that names `path`, such as the environment around a program."""
        above = [folder for folder in path.parents if not self._around.root.is_relative_to(folder)]
        above = [folder for folder in above if folder not in self.code_folders and folder not in _SYSTEM]
        if environment := next((folder for folder in above if holds_tooling(str(folder))), None):
            return environment
        return above[0] if above and path.is_file() and not self._may_show_unsearched else path

    def _neighbours(self, folder: Path) -> list[Path]:
        limit = self.limit_of(folder)
        found = entries(folder, limit + 1) if folder.is_relative_to(self._around.top) else []
        names = [entry.name for entry in found if entry.name.isprintable() and len(found) <= limit]
        return self._fit_to_show([folder / name for name in sorted(names)])

    def _fit_to_show(self, paths: list[Path]) -> list[Path]:
        around = self._around
        if self._isolation == "landlock":  # which cannot tell an absolute path from a relative one
            used = [real(path) for path in around.absolute]
            paths = [
                path
                for path in paths
                if not path.name.startswith(".") and not any(one.is_relative_to(real(path)) for one in used)
            ]
        never = {*_SYSTEM, *around.runyards, around.root, *around.root.parents}
        return [path for path in paths if path not in never]

    def _show(self, first: Path, effort: _Effort) -> None:
        """With all that its links lead to."""
        waiting = collections.deque([self._follow(first)])
        while waiting:
            path = waiting.popleft()
            if path in self.wanted or (path in self.code and path != first) or self._around.is_shared(path):
                continue
            if self._around.root.is_relative_to(path) or is_kernels(path) or not os.path.lexists(path):
                continue
            if os.path.isdir(path) and not self.is_searched(path):
                waiting += self._search(str(path), effort)
                if not (self._may_show_unsearched or self.searched[str(path)]):
                    continue
            self.wanted.add(path)

    def _follow(self, path: Path) -> Path:
        """Where it ends. The links on the way there are shown too."""
        here = self._around.root if path.is_relative_to(self._around.root) else Path("/")
        for name in path.relative_to(here).parts:
            here /= name
            if here.is_symlink():
                link, here = here, real(here)
                is_known = link in self.code or self.is_searched(link)
                if not (is_known or self._around.is_shared(link) or is_kernels(link)):
                    self.aliases[link] = here
                    self.wanted.add(link)
        return here

    def _search(self, top: str, effort: _Effort) -> list[Path]:
        """Returns what its links lead to outside it; nothing if the effort does not suffice."""
        waiting, links, passed_over = collections.deque([top]), {}, []
        self.searched[top], own = False, [os.geteuid(), os.getegid()]
        while waiting:
            folder = waiting.popleft()
            if self.searched.get(folder) or folder in self._shared:
                continue
            if self._isolation == "copies" and holds_tooling(folder):
                continue
            listing = None if folder in self._runyards - {top} else self.listings.of(folder, effort.left)
            if listing is None:
                if folder not in self._runyards - {top} and os.access(folder, os.R_OK):
                    return []
                passed_over.append(folder)
                continue
            if listing.owner != own and len(self.foreign) < _MAX_FOREIGN:
                self.foreign.append(Path(folder))
            if effort.left is not None:
                effort.left -= listing.size + _FOLDER_EFFORT * len(listing.folders)
                effort.left -= effort.per_link * len(listing.links)
                if effort.left < 0:
                    return []
            waiting += (f"{folder}/{name}" for name in listing.folders)
            if listing.links:
                links[folder] = listing.links
        self.searched |= {top: True, **dict.fromkeys(passed_over, False)}
        targets = []
        for folder, texts in links.items():
            self.with_links.update(_and_above(folder))
            for name in _leading_out(top, folder, texts):
                self.aliases[Path(folder, name)] = target = self._end_of(os.path.join(folder, texts[name]))
                targets += [] if self.is_searched(target) else [target]
        return targets

    def _end_of(self, path: str) -> Path:
        folder, name = os.path.split(path)
        if name in ("", ".", "..") or os.path.islink(path):
            return real(Path(path))
        if folder not in self._real_folders:
            self._real_folders[folder] = real(Path(folder))
        return self._real_folders[folder] / name


def _leading_out(top: str, folder: str, links: dict[str, str]) -> Iterable[str]:
    """A link that stays inside needs no care, since each link that it leads through is looked at too."""
    is_environment = folder.endswith("/bin") and os.path.exists(f"{folder}/../pyvenv.cfg")
    for name, text in links.items():
        is_plain = not os.path.isabs(text) and os.path.normpath(text) == text.removeprefix("./").rstrip("/")
        stays = is_plain and text.count("../") + text.endswith("..") <= folder.count("/", len(top))
        # Python finds its library from where this link ends, and in a container that is the image's.
        if not stays and not (is_environment and name.startswith("python")):
            yield name


def _and_above(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def nearest(verdicts: dict[str, bool], path: str) -> bool:
    """That on the path, or else on the nearest folder above it that has one."""
    while path and path not in verdicts:
        path = path.rpartition("/")[0]
    return verdicts.get(path or "/", False)


def is_kernels(path: Path) -> bool:
    return path.parts[1:2] in (("dev",), ("proc",), ("sys",)) and not path.is_relative_to("/dev/shm")


def is_the_systems(path: Path) -> bool:
    """Whether a container has its own in that place."""
    return is_kernels(path) or path.parts[1:2] in (
        ("bin",),
        ("etc",),
        ("lib",),
        ("lib64",),
        ("sbin",),
        ("usr",),
    )


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def entries(folder: Path, limit: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return list(itertools.islice(found, limit))
    except OSError:
        return []
