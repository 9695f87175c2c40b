"""Decides which of a project's files are code to keep, and which are data to leave where they are.

Of the ignored files, small ones are kept, but never hidden files, logs or folders of over 100 entries. Of a
large folder, the source code is kept, and the smallest files beside it. In a user's home folder, only the
source files and packages at its top are code, and the folder of a script that the command names.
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

from runyard.store.home import MARKER
from runyard.store.snapshots import is_log, is_source

MAX_FILE_SIZE = 5 << 20
MAX_FOLDER_DATA = 50 << 20  # bytes in a folder's files that are not source code
MAX_FOLDER_DATA_FILES = 1000
MAX_FOLDER_FILES = 20_000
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

    def absorb(self, inner: "Scan") -> None:
        self.files |= inner.files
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

    by_rule: list[str] = []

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
            elif is_folder and _is_many_data_files(root, path, rules):
                scan.large.append(path)
            elif is_folder:
                _add_folder(scan, path, visit(f"{path}/", rules))
            elif (size := entry.stat().st_size) > MAX_FILE_SIZE and not is_source(path):
                scan.large.append(path)
            else:
                scan.files[path] = size
            if prefix and len(scan.files) + len(scan.large) > MAX_FOLDER_FILES:
                break  # it is left out whole, so the rest need not be looked at
        return scan

    scan = visit("", _rules_in(root / ".git/info/exclude", ""))
    _shed_data(scan, [path for path in scan.files if "/" not in path])
    left_out = set(scan.ignored)
    _keep_small_ignored(scan, root, [path for path in by_rule if path in left_out])
    return scan


def _is_many_data_files(root: Path, folder: str, rules: Rules) -> bool:
    """Told from names alone, which is many times quicker than a visit."""
    waiting, count = collections.deque([folder]), 0
    while waiting and count <= MAX_FOLDER_FILES:
        folder = waiting.popleft()
        with contextlib.suppress(OSError), os.scandir(root / folder) as entries:
            for entry in itertools.islice(entries, MAX_FOLDER_FILES + 1):
                if entry.name == ".gitignore" or is_source(entry.name):
                    return False
                if not entry.is_dir(follow_symlinks=False):
                    count += 1
                elif entry.name not in _TOOLING and not _is_ignored(f"{folder}/{entry.name}/", rules):
                    waiting.append(f"{folder}/{entry.name}")
    return count > MAX_FOLDER_DATA_FILES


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
    too_many = len(inner.files) + len(inner.large) > MAX_FOLDER_FILES
    if too_many or (_is_much_data(inner, list(inner.files)) and not any(map(is_source, inner.files))):
        scan.large.append(path)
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
