"""Plans how a working folder shows what its snapshot leaves out: data, neighbours, and where links lead.

No count in this file decides whether an original is safe. A folder that is too large to be mirrored entry by
entry is linked whole, and then a write in it fails. survey.py finds what there is to show.

Links lead into two read-only views of `/`. One has only what was searched, so that a path that leaves a
linked folder by `..` meets none of the originals' own links. The other has everything, and is sealed.
"""

import collections
import contextlib
import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.files import mount_points
from runyard.launch.project.scan import holds_tooling
from runyard.launch.project.survey import (
    Surroundings,
    Survey,
    entries,
    is_kernels,
    is_the_systems,
    nearest,
    real,
)
from runyard.store.run_files import Isolation

SEARCHED_VIEW, WHOLE_VIEW = "originals", "all"
_MIRRORED_ENTRIES = 2000
_FEW_MOUNTS, _MANY_MOUNTS = 300, 5000
_COPIED_ENTRIES = 100_000
_REPOSITORY_STATE = "HEAD config index shallow packed-refs info/exclude refs/**/* reftable/*".split()


@dataclass
class Overlay:
    """The other paths are relative to `lower`. The last four make layers between it and `upper`."""

    lower: Path
    upper: Path
    follows: dict[str, bool]  # the folders, outer ones first, below which links begin or cease to work
    hidden: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    given: dict[str, Path] = field(default_factory=dict)


@dataclass
class Attachments:
    """The first four are by their places in the working folder."""

    folders: dict[Path, Path] = field(default_factory=dict)  # their originals, outer ones first
    links: dict[Path, str] = field(default_factory=dict)  # their targets
    copies: dict[Path, Path] = field(default_factory=dict)  # their originals
    texts: dict[Path, bytes] = field(default_factory=dict)
    overlays: list[Overlay] = field(default_factory=list)
    read_only: dict[str, Path] = field(default_factory=dict)  # the originals behind the links' targets
    guarded: list[Path] = field(default_factory=list)  # what the searched view has, or Landlock guards
    ends: list[Path] = field(default_factory=list)  # read-only in place, since links in a view lead there
    followed: list[Path] = field(default_factory=list)  # the folders of the whole view in which links work


def plan_attachments(
    around: Surroundings, isolation: Isolation, views: Path | None, *, can_seal: bool
) -> Attachments:
    """`views` is the folder that will hold the two. Without it, links lead to the originals.

    `can_seal` says that the job's mounts can be kept from following links.
    """
    survey = Survey(around, isolation, can_seal=can_seal)
    planned = _Planner(around, isolation, views, survey, has_searched_view=isolation == "links").plan()
    if isolation == "links" and can_seal and len(planned.guarded) > _MANY_MOUNTS:
        return _Planner(around, isolation, views, survey, has_searched_view=False).plan()
    return planned


class _Planner:
    def __init__(
        self,
        around: Surroundings,
        isolation: Isolation,
        views: Path | None,
        survey: Survey,
        *,
        has_searched_view: bool,
    ) -> None:
        self._around, self._isolation, self._views, self._survey = around, isolation, views, survey
        self._has_searched_view = has_searched_view
        self._attachments = Attachments()
        self._reachable: set[Path] = set()  # what links lead to in the searched view
        self._needed_runs: set[Path] = set()
        self._between = functools.cache(self._path_between)  # for a data set that is made of links
        self._code_folders, self._wanted, self._far = survey.code_folders, survey.wanted, survey.far
        self._aliases = survey.aliases
        self._spine: dict[Path, set[Path]] = {}  # folders on the way to any of these, and their next steps
        self._unopened: collections.deque[Path] = collections.deque()
        self._holds_mounts = _folders_with_mounts() if isolation == "overlay" else set()
        self._follows: dict[str, bool] = {}  # whether an overlay follows the links below these folders
        self._passed_links: list[Path] = []  # in folders that follow links only to reach something else

    def plan(self) -> Attachments:
        around = self._around
        # One file that the job names must not have a crowded folder around it mirrored.
        wanted, runyards = (dict.fromkeys(map(str, paths), True) for paths in (self._wanted, around.runyards))
        outermost = [
            path
            for path in self._wanted
            if not nearest(wanted, os.path.dirname(path)) or nearest(runyards, str(path))
        ]
        for path in (
            *self._code_folders,
            *outermost,
            *self._far,
            *self._aliases,
            *around.shared,
            *around.given,
            *(folder for folder in around.runyards if self._survey.is_searched(folder.parent)),
        ):
            while path != path.parent and path not in (steps := self._spine.setdefault(path.parent, set())):
                steps.add(path)
                path = path.parent
        self._spine.setdefault(around.root, set())
        if self._isolation == "overlay":
            self._choose_where_links_work()
        for path in around.shared:
            self._link(path, str(path))
        for name, target in around.snapshot.links.items():
            if os.path.isabs(target):
                self._link(around.root / name, self._way_to(around.root / name))
        self._place(around.top, is_whole=False)
        self._open_folders()
        if self._isolation == "copies" and ".git" in around.snapshot.linked:
            self._stand_in_for_repository(around.root / ".git")
        # A link that the job has renamed still leads to its original.
        renamed = [path for path in around.deleted if os.path.isdir(path)]
        if self._has_searched_view:
            self._reachable.update(filter(self._is_harmless, renamed))
            self._attachments.guarded = self._few_mounts()
        elif self._isolation == "landlock":
            # So does a path that leaves a linked folder by `..`, perhaps to meet one of the originals' links.
            ends = [end for end in {*self._aliases.values()} if self._survey.searched.get(str(end))]
            self._attachments.guarded = [*self._needed_runs, *renamed, *ends, *self._survey.beside(ends)]
        return self._attachments

    def _is_harmless(self, folder: Path) -> bool:
        """Whether none of its links leads out of it."""
        return self._survey.is_searched(folder) and folder not in self._spine

    def _few_mounts(self) -> list[Path]:
        """Files and harmless folders that together hold all that is reachable."""
        is_harmless = functools.cache(self._is_harmless)
        tops = set(self._needed_runs)
        for path in self._reachable:
            while is_harmless(path.parent):
                path = path.parent
            tops.add(path)
        tops = _outermost(tops)
        counts = collections.Counter(folder for path in tops for folder in path.parents)
        crowded = [folder for folder, count in counts.items() if count > _FEW_MOUNTS]
        for folder in sorted(crowded, reverse=True):  # inner ones first
            if counts[folder] > _FEW_MOUNTS and (
                self._survey.keeps_its_links(folder) or self._guard_ends_of_links(folder)
            ):
                tops.add(folder)
                counts.subtract(dict.fromkeys(folder.parents, counts[folder] - 1))
        return sorted(_outermost(tops))

    def _guard_ends_of_links(self, folder: Path) -> bool:
        """The last resort where nothing can be sealed, since absolute paths cannot write there either."""
        if self._survey.can_seal or not self._survey.is_searched(folder):
            return False
        reached, known = {str(folder): True}, 0
        while len(reached) > known:
            known = len(reached)
            reached |= {str(end): True for link, end in self._aliases.items() if nearest(reached, str(link))}
        ends = {Path(end) for end in reached if not is_the_systems(Path(end))}
        ends = {end for end in ends - {folder} if not self._around.is_shared(end)}
        is_few = len(ends) <= _FEW_MOUNTS // 10
        ends = {end if os.path.isdir(end) or (is_few and os.path.exists(end)) else end.parent for end in ends}
        if any(own.is_relative_to(path) for own in self._around.runyards for path in (folder, *ends)):
            return False
        self._attachments.ends = sorted(_outermost({*self._attachments.ends, *filter(os.path.exists, ends)}))
        return True

    def _choose_where_links_work(self) -> None:
        """An overlay also shows all that lies along the way to what is wanted, and that is not searched."""
        around, survey = self._around, self._survey
        follows = self._follows = {**survey.searched, str(around.root): True}
        for folder in self._code_folders - self._wanted:
            for step in self._spine.get(folder, set()) - self._code_folders:
                follows.setdefault(str(step), survey.is_searched(step))
        ways: dict[Path, int | None] = {folder: survey.limit_of(folder) for folder in around.root.parents}
        ways |= dict.fromkeys(link.parent for link in (*self._aliases, *around.shared))
        for folder, limit in ways.items():
            if survey.is_searched(folder) or folder in self._code_folders or folder in self._holds_mounts:
                continue
            listing = survey.listings.of(str(folder), limit)
            follows[str(folder)] = listing is not None
            if listing is not None:
                self._passed_links += [folder / name for name in listing.links]
                for name in listing.folders:
                    follows.setdefault(os.path.join(folder, name), False)

    def _place(self, path: Path, *, is_whole: bool) -> None:
        around = self._around
        if path in around.shared or around.mirror_of(path) in self._attachments.links:
            return
        if path in around.deleted and path not in self._code_folders and path not in around.given:
            return
        if path in around.runyards and path not in self._spine and path not in self._wanted:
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
            inner |= {Path(entry.path) for entry in entries(folder)}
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
                if copies and (folder / "pyvenv.cfg").is_file():
                    self._stand_in_for(folder)
                elif (is_tooling and not (copies and folder in named)) or not os.access(
                    folder, os.R_OK | os.X_OK
                ):
                    self._attach(folder)
                elif (size := len(entries(folder, budget + 1))) <= budget:
                    budget -= size
                    self._open(folder, is_whole=True)
                elif copies:
                    raise too_much_to_copy(folder, around.root)
                else:
                    self._link_whole(folder)

    def _stand_in_for(self, environment: Path) -> None:
        """A virtual environment of the run's own, which has the original's packages on its path."""
        mirror_of = self._around.mirror_of
        self._make_folder(environment / "bin")
        self._attach(environment / "pyvenv.cfg")
        for entry in (*entries(environment), *entries(environment / "bin")):
            path = Path(entry.path)
            if entry.is_symlink() and (entry.name.startswith("python") or entry.name == "lib64"):
                self._link(path, os.readlink(path))
            elif path.parent != environment and entry.is_file() and os.access(path, os.R_OK):
                self._attachments.copies[mirror_of(path)] = path
        for packages in environment.glob("lib/*/site-packages"):
            self._make_folder(packages)
            line = f"import site; site.addsitedir({str(packages)!a})\n"
            self._attachments.texts[mirror_of(packages) / "original.pth"] = line.encode()

    def _stand_in_for_repository(self, git: Path) -> None:
        """A repository of the run's own, which borrows the original's objects, for `git rev-parse HEAD`."""
        around, attachments = self._around, self._attachments
        is_placed = around.mirror_of(git) in (*attachments.folders, *attachments.links)
        if is_placed or git in around.deleted or git.is_symlink() or not os.path.isdir(git / "objects"):
            return
        self._make_folder(git / "refs")
        self._make_folder(git / "objects/info")
        attachments.texts[around.mirror_of(git / "objects/info/alternates")] = os.fsencode(git / "objects")
        for path in (path for pattern in _REPOSITORY_STATE for path in git.glob(pattern)):
            if not path.is_symlink() and path.is_file() and path.suffix != ".lock":
                self._make_folder(path.parent)
                self._attach(path)

    def _attach(self, path: Path) -> None:
        if path.is_symlink():
            self._link(path, self._way_to(path))
        elif self._isolation != "copies":
            self._link_whole(path)
        elif os.path.isfile(path) and os.access(path, os.R_OK):
            self._attachments.copies[self._around.mirror_of(path)] = path

    def _give(self, path: Path, source: Path) -> None:
        if self._isolation == "copies":
            self._attachments.copies[self._around.mirror_of(path)] = source
            return
        home = self._around.runyards[0]
        self._needed_runs.add(home / source.relative_to(home).parts[0])
        self._link(path, self._seen_at(real(source)))

    def _link_whole(self, path: Path) -> None:
        survey = self._survey
        self._link(path, self._seen_at(path))
        if path in self._reachable or str(path) not in survey.with_links:
            return
        if survey.is_searched(path):
            self._attachments.followed.append(path)
        else:
            searched = (
                top for top, is_whole in survey.searched.items() if is_whole and top in survey.with_links
            )
            self._attachments.followed += [Path(top) for top in searched if top.startswith(f"{path}/")]

    def _seen_at(self, path: Path) -> str:
        is_harmless = self._is_harmless(path) or not (path in self._far or os.path.isdir(path))
        if self._has_searched_view and is_harmless:
            self._reachable.add(path)
        # Where the whole view cannot be sealed, a link to anything else leads nowhere.
        view = WHOLE_VIEW if self._survey.can_seal and path not in self._reachable else SEARCHED_VIEW
        target = f"{self._views}/{view}{path}" if self._views else str(path)
        self._attachments.read_only[target] = path
        return target

    def _way_to(self, link: Path) -> str:
        """What a link must say for it to end inside the working folder, or where nothing can be written."""
        target, around = self._aliases.get(link) or real(link), self._around
        if around.is_shared(target) or is_kernels(target):
            return str(target)
        is_placed = target in self._survey.code or target in self._spine or target in self._wanted
        is_shown = is_placed or self._survey.is_searched(target) or link in self._aliases
        if not (target.is_relative_to(around.top) and (is_shown or self._isolation == "copies")):
            return self._seen_at(target)
        name = "" if target == around.root else target.name  # the root's copy may have another name
        folder = target.parent if name else target
        # An absolute link stays so. Once copied, a relative one could lead anywhere, even to the original.
        start = None if self._is_absolute(link) else link.parent
        return os.path.normpath(f"{self._between(start, folder)}/{name}")

    def _is_absolute(self, link: Path) -> bool:
        name = str(link).removeprefix(f"{self._around.root}/")
        with contextlib.suppress(OSError):  # removed since
            return os.path.isabs(self._around.snapshot.links.get(name) or os.readlink(link))
        return True

    def _path_between(self, start: Path | None, end: Path) -> str:
        mirror_of = self._around.mirror_of
        return os.path.relpath(mirror_of(end), mirror_of(start)) if start else str(mirror_of(end))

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
        prefix = os.path.join(lower, "")

        def inside(paths: Iterable[Path]) -> list[Path]:
            return [path for path in paths if str(path).startswith(prefix)]

        hidden = {
            path for path in inside(around.runyards) if path not in self._spine and path not in self._wanted
        }
        hidden.update(inside(around.deleted))
        if around.root.is_relative_to(lower) or lower in self._code_folders:
            hidden.update(self._not_data(lower if lower in self._code_folders else around.root))

        is_hidden = dict.fromkeys(map(str, hidden), True)

        def shown(paths: Iterable[Path]) -> list[Path]:
            return [path for path in inside(paths) if not nearest(is_hidden, str(path))]

        follows = {"": nearest(self._follows, str(lower))}
        for folder, verdict in sorted(self._follows.items()):
            if folder.startswith(prefix) and verdict != nearest(self._follows, os.path.dirname(folder)):
                follows[folder.removeprefix(prefix)] = verdict
        links = shown({*self._aliases, *self._passed_links})
        self._attachments.overlays.append(
            Overlay(
                lower,
                around.mirror_of(lower),
                follows,
                hidden=[str(path.relative_to(lower)) for path in hidden if hidden.isdisjoint(path.parents)],
                links={str(link).removeprefix(prefix): self._way_to(link) for link in links},
                folders=[str(folder.relative_to(lower)) for folder in shown(self._survey.foreign)],
                given={
                    str(path.relative_to(lower)): real(around.given[path]) for path in inside(around.given)
                },
            )
        )

    def _not_data(self, folder: Path) -> Iterable[Path]:
        """Today's code, of which the job must see none: it has the recorded code."""
        if folder in self._wanted:
            return
        for entry in entries(folder):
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


def _outermost(paths: set[Path]) -> set[Path]:
    names = dict.fromkeys(map(str, paths), True)
    return {path for path in paths if not nearest(names, os.path.dirname(path))}


def too_much_to_copy(path: Path, root: Path) -> UserError:
    name = os.path.relpath(path, root)
    return UserError(
        f"this machine has no user namespaces, Landlock or reflinks to protect {name} from the job, and it "
        f"is too large to copy. Let runs use it in place with `shared: [{name}]`, or run with --in-place."
    )


def _folders_with_mounts() -> set[Path]:
    return {folder for point in mount_points() for folder in point.parents}
