"""Decides which of a project's files are code to keep, and which are data to leave where they are.

Source code that is not ignored is kept wherever it lies, and of a large folder also the smallest files beside
it. Of the ignored files, small ones are kept, but never hidden files, logs or folders of over
100 entries. In a user's home folder, only the source files and packages at its top are code, and the folder
of a script that the command names.
"""

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pathspec

from runyard.base.errors import UserError
from runyard.base.units import format_size
from runyard.launch.project.listings import Listings
from runyard.store.home import MARKER
from runyard.store.snapshots import is_log, is_source

MAX_FILE_SIZE = 5 << 20
MAX_FOLDER_DATA = 50 << 20  # bytes in a folder's files that are not source code
MAX_FOLDER_DATA_FILES = 1000
MAX_FOLDER_FILES = 20_000  # that are not source code; past that, none of them is kept
MAX_SOURCE_FILES = 50_000
MAX_SOURCE_TOTAL = 1 << 30
MAX_IGNORED_SIZE = 1 << 20  # an ignored file up to this size may be a setting, and is kept as code is
MAX_IGNORED_SIBLINGS = 100  # more files than this in one folder are data
MAX_IGNORED_TOTAL = 8 << 20  # with each file counted as 16 kB at least

_JUNK = {"__pycache__", ".mypy_cache", ".ruff_cache", ".pytest_cache", ".ipynb_checkpoints", ".DS_Store"}
_TOOLING = {".git", ".hg", ".svn", ".cache", ".tox", "node_modules"}
_TOOLING_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")

Rules = list[tuple[str, pathspec.GitIgnoreSpec]]


@dataclass
class Scan:
    """Paths are relative to the project."""

    files: dict[str, int] = field(default_factory=dict)  # their sizes
    links: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    large: list[str] = field(default_factory=list)
    # Version control, environments, caches and personal files.
    tooling: list[str] = field(default_factory=list)
    kept_ignored: set[str] = field(default_factory=set)  # among `files`
    others: int = 0  # how many of `files` and `large` are not source code

    def absorb(self, inner: "Scan") -> None:
        self.files |= inner.files
        self.others += inner.others
        for name in ("links", "folders", "ignored", "large", "tooling"):
            getattr(self, name).extend(getattr(inner, name))


def scan_project(
    root: Path,
    tracked: Collection[str],
    never: Collection[str],
    home_marker: str,
    is_personal: Callable[[str], bool] = lambda path: False,
) -> Scan:
    """`tracked` files count whatever .gitignore says. `never` holds absolute paths, such as the cache."""
    wanted = {*tracked, *(str(parent) for path in tracked for parent in Path(path).parents)}

    above_sources = {str(parent) for path in tracked if is_source(path) for parent in Path(path).parents}
    by_rule: list[str] = []
    listings, sources, total = Listings(root), set(), 0

    def count_source(path: str, size: int) -> None:
        nonlocal total
        total += 0 if path in sources else size
        sources.add(path)
        if len(sources) > MAX_SOURCE_FILES or total > MAX_SOURCE_TOTAL:
            raise _too_much_source(root, path)

    def only_sources(folder: str, rules: Rules) -> Scan:
        """The folder is data as a whole, and its source code is recorded too."""
        scan = Scan(large=[folder], others=1)
        forced = (path for path in tracked if path.startswith(f"{folder}/") and is_source(path))
        for path in itertools.chain(_sources_below(root, folder, rules, listings), forced):
            is_file = os.path.isfile(root / path) and not os.path.islink(root / path)
            is_hidden = any(map(is_personal, (path, *map(str, Path(path).parents[:-1]))))
            if is_file and not is_hidden and os.access(root / path, os.R_OK):
                scan.files[path] = (root / path).stat().st_size
                count_source(path, scan.files[path])
        above = {str(parent) for path in scan.files for parent in Path(path).parents}
        scan.folders = sorted(above - set(map(str, Path(folder).parents)))
        return scan

    def visit(prefix: str, rules: Rules) -> Scan:
        scan = Scan()
        rules = rules + _rules_in(root / prefix / ".gitignore", prefix)
        for entry in sorted(os.scandir(root / prefix), key=lambda entry: entry.name):
            path = prefix + entry.name
            is_folder = entry.is_dir(follow_symlinks=False)
            is_home = not entry.is_file() and os.path.exists(f"{entry.path}/{home_marker}")
            if entry.name in _JUNK or entry.path in never or is_home:
                continue
            if (
                entry.name in _TOOLING
                or (is_personal(path) and _is_text(path))
                or (is_folder and holds_tooling(entry.path))
            ):
                scan.tooling.append(path)
            elif (path not in wanted and _is_ignored(path + "/" * is_folder, rules)) or not _is_text(path):
                scan.ignored += [path] if _is_text(path) else []
                by_rule.append(path)
            elif entry.is_symlink():
                scan.links.append(path)
            elif not (is_folder or entry.is_file()) or not os.access(entry.path, os.R_OK):
                scan.ignored.append(path)
            elif is_folder and path not in above_sources and _is_many_data_files(root, path, rules, listings):
                scan.absorb(Scan(large=[path], others=1))
            elif is_folder:
                inner = visit(f"{path}/", rules)
                if inner.others > MAX_FOLDER_FILES:
                    scan.absorb(only_sources(path, rules))
                else:
                    _add_folder(scan, path, inner)
            elif is_source(path):
                scan.files[path] = entry.stat().st_size
                count_source(path, scan.files[path])
            elif (size := entry.stat().st_size) > MAX_FILE_SIZE:
                scan.absorb(Scan(large=[path], others=1))
            else:
                scan.files[path] = size
                scan.others += 1
            if prefix and scan.others > MAX_FOLDER_FILES:
                break  # only its source code is kept, which is found more quickly
        return scan

    scan = visit("", _rules_in(root / ".git/info/exclude", ""))
    listings.save()
    _shed_data(scan, [path for path in scan.files if "/" not in path])
    left_out = set(scan.ignored)
    _keep_small_ignored(scan, root, [path for path in by_rule if path in left_out])
    return scan


def _is_many_data_files(root: Path, folder: str, rules: Rules, listings: Listings) -> bool:
    """Told from names alone, which is many times quicker than a visit."""
    waiting, count = collections.deque([folder]), 0
    while waiting:
        folder = waiting.popleft()
        if (listing := listings.of(f"{root}/{folder}")) is not None:
            if listing.sources:
                return False
            count += listing.size - len(listing.folders)
            waiting += _inner_folders(folder, listing.folders, rules)
    return count > MAX_FOLDER_DATA_FILES


def _inner_folders(folder: str, names: list[str], rules: Rules) -> list[str]:
    paths = (f"{folder}/{name}" for name in names if not is_junk(name))
    return [path for path in paths if not _is_ignored(f"{path}/", rules)]


def _sources_below(root: Path, folder: str, rules: Rules, listings: Listings) -> Iterator[str]:
    """Likewise from names alone."""
    waiting = collections.deque([(folder, rules)])
    while waiting:
        folder, rules = waiting.popleft()
        if (listing := listings.of(f"{root}/{folder}")) is None:
            continue
        if listing.folders and (holds_tooling(f"{root}/{folder}") or os.path.exists(root / folder / MARKER)):
            continue
        if ".gitignore" in listing.sources:
            rules = rules + _rules_in(root / folder / ".gitignore", f"{folder}/")
        paths = (f"{folder}/{name}" for name in listing.sources if is_source(name))
        yield from (path for path in paths if _is_text(path) and not _is_ignored(path, rules))
        waiting += [(inner, rules) for inner in _inner_folders(folder, listing.folders, rules)]


def _too_much_source(root: Path, last: str) -> UserError:
    return UserError(
        f"{root} holds over {MAX_SOURCE_FILES:,} source files or {format_size(MAX_SOURCE_TOTAL)} of them, "
        f"which is too much to record. Name those that are data in .gitignore. The count stopped at {last}."
    )


def _keep_small_ignored(scan: Scan, root: Path, ignored: list[str]) -> None:
    """A queued job must read a local config as it was submitted. The smallest are kept first."""
    groups: dict[str, list[str]] = {}
    for path in ignored:
        if os.path.isdir(root / path) and not os.path.islink(root / path):
            groups[f"{path}/"] = list(itertools.islice(_visible_below(root, path), MAX_IGNORED_SIBLINGS + 1))
        else:
            groups.setdefault(os.path.dirname(path), []).append(path)
    candidates = [
        ((root / path).stat().st_size, path)
        for paths in groups.values()
        if len(paths) <= MAX_IGNORED_SIBLINGS
        for path in paths
        if _may_be_setting(root, path)
    ]
    total, folders = 0, set(scan.folders)
    for size, path in sorted(candidates):
        total += max(size, 16 << 10)
        if size > MAX_IGNORED_SIZE or total > MAX_IGNORED_TOTAL:
            break
        scan.files[path] = size
        scan.kept_ignored.add(path)
        folders.update(str(parent) for parent in Path(path).parents[:-1])
    scan.folders += sorted(folders - set(scan.folders))
    scan.ignored = [path for path in scan.ignored if path not in scan.files]


def _visible_below(root: Path, folder: str) -> Iterator[str]:
    if os.path.exists(root / folder / MARKER):  # a home of runs
        return
    with contextlib.suppress(OSError), os.scandir(root / folder) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and entry.name not in _JUNK:
                yield f"{folder}/{entry.name}"
                if entry.is_dir(follow_symlinks=False) and not holds_tooling(entry.path):
                    yield from _visible_below(root, f"{folder}/{entry.name}")


def _may_be_setting(root: Path, path: str) -> bool:
    """Hidden files are left where they are, since credentials are kept in them."""
    is_hidden = any(part.startswith(".") for part in path.split("/"))
    is_file = os.path.isfile(root / path) and not os.path.islink(root / path)
    return (
        is_file and not is_hidden and not is_log(path) and _is_text(path) and os.access(root / path, os.R_OK)
    )


def _add_folder(scan: Scan, path: str, inner: Scan) -> None:
    if _is_much_data(inner, list(inner.files)) and not any(map(is_source, inner.files)):
        scan.absorb(Scan(large=[path], others=1))
        return
    _shed_data(inner, [name for name in inner.files if name.rpartition("/")[0] == path])
    scan.folders.append(path)
    scan.absorb(inner)


def _shed_data(scan: Scan, paths: list[str]) -> None:
    """Where much data lies beside source code, keep the code and the smallest of the rest."""
    if not _is_much_data(scan, paths):
        return
    total = 0
    for number, path in enumerate(
        sorted((path for path in paths if not is_source(path)), key=scan.files.__getitem__)
    ):
        total += scan.files[path]
        if number >= MAX_FOLDER_DATA_FILES or total > MAX_FOLDER_DATA:
            del scan.files[path]
            scan.large.append(path)


def _is_much_data(scan: Scan, paths: list[str]) -> bool:
    sizes = [scan.files[path] for path in paths if not is_source(path)]
    return len(sizes) > MAX_FOLDER_DATA_FILES or sum(sizes) > MAX_FOLDER_DATA


def is_junk(name: str) -> bool:
    return name in _JUNK or name in _TOOLING


def holds_tooling(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{marker}") for marker in _TOOLING_MARKERS)


def _is_text(path: str) -> bool:
    """False for a name whose bytes are not UTF-8, which no record can hold."""
    return path.isascii() or not re.search("[\ud800-\udfff]", path)


def _rules_in(file: Path, prefix: str) -> Rules:
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError:
        return []
    return [(prefix, pathspec.GitIgnoreSpec.from_lines(line for line in lines if _is_pattern(line)))]


def _is_pattern(line: str) -> bool:
    try:
        pathspec.GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):  # git passes over such lines too
        return False
    return True


def _is_ignored(path: str, rules: Rules) -> bool:
    for prefix, spec in reversed(rules):  # the nearest .gitignore with an opinion wins
        if (verdict := spec.check_file(path.removeprefix(prefix)).include) is not None:
            return verdict
    return False
