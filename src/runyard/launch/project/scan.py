"""Decides which of a project's files are code to keep, and which are data to leave where they are."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

import pathspec

from runyard.store.snapshots import is_source

MAX_FILE_SIZE = 5 << 20
MAX_FOLDER_DATA = 50 << 20  # bytes in a folder's files that are not source code
MAX_FOLDER_DATA_FILES = 1000
MAX_FOLDER_FILES = 20_000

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
    tooling: list[str] = field(
        default_factory=list
    )  # version control, environments, caches and personal files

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

    def visit(prefix: str, rules: Rules) -> Scan:
        scan = Scan()
        rules = rules + _rules_in(root / prefix / ".gitignore", prefix)
        for entry in sorted(os.scandir(root / prefix), key=lambda entry: entry.name):
            path = prefix + entry.name
            is_folder = entry.is_dir(follow_symlinks=False)
            if entry.name in _JUNK or entry.path in never or os.path.exists(f"{entry.path}/{home_marker}"):
                continue
            if (
                entry.name in _TOOLING
                or (is_personal(path) and _is_text(path))
                or (is_folder and _holds_tooling(entry.path))
            ):
                scan.tooling.append(path)
            elif (path not in wanted and _is_ignored(path + "/" * is_folder, rules)) or not _is_text(path):
                scan.ignored += [path] if _is_text(path) else []
            elif entry.is_symlink():
                scan.links.append(path)
            elif not (is_folder or entry.is_file()) or not os.access(entry.path, os.R_OK):
                scan.ignored.append(path)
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
    return scan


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


def _holds_tooling(folder: str) -> bool:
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
