"""Captures a project's code at submission, without its data and without secrets."""

import hashlib
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import msgspec

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.places import cache_dir
from runyard.launch.project.scan import Scan, scan_project
from runyard.spec.secret_files import is_secret_file, learn_from_secret_files, redact
from runyard.spec.secrets import Secrets
from runyard.store.home import MARKER, Home
from runyard.store.records import Code
from runyard.store.snapshots import Snapshot, SnapshotFile, Snapshots, is_log, is_source

_VARIABLE = re.compile(r"""(?:environ(?:\[|\.get\()|getenv\(|oc\.env:)\s*["']?([A-Z]\w*)""")
_PROJECT_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg")


def capture(
    home: Home, directory: Path, job_file: Path | None, secrets: Secrets, *, in_place: bool
) -> tuple[Code, str]:
    """The code, and its uncommitted changes to tracked files."""
    if not directory.is_dir():
        raise UserError(f"the job's folder {directory} does not exist.")
    root = project_root(directory)
    commit = ask_git(root, "rev-parse", "HEAD").strip() or None
    tracked = tracked_files(root) if commit else []
    name = digest = None
    learn_from_secret_files(directory, os.listdir(directory), secrets)
    if not in_place:
        scan = _scan(home, root, tracked)
        if directory != root and directory.relative_to(root).as_posix() not in scan.folders:
            root, commit = directory, None  # the job starts in a folder that the project ignores
            scan = _scan(home, root, [])
        name, digest = _snapshot(home, root, scan, job_file, secrets)
    if commit is None:
        return Code(root=str(root), snapshot=name, digest=digest), ""
    patch = uncommitted_changes(root, leave_out=is_secret_file)
    code = Code(
        root=str(root),
        snapshot=name,
        digest=digest,
        commit=commit,
        branch=ask_git(root, "branch", "--show-current").strip() or None,
        dirty=bool(ask_git(root, "status", "--porcelain", "--", ".")),
    )
    return code, redact(patch.encode(errors="replace").decode(), secrets)


def project_root(directory: Path) -> Path:
    """The repository around `directory`, else the Python project, else the current folder if it is inside."""
    too_wide = {Path.home(), *Path.home().parents}
    folders = [directory, *(folder for folder in directory.parents if folder not in too_wide)]
    for markers in ((".git",), _PROJECT_MARKERS):
        for folder in folders:
            if any(os.path.exists(folder / marker) for marker in markers):
                return folder
    return Path.cwd() if Path.cwd() in folders else directory


def _scan(home: Home, root: Path, tracked: list[str]) -> Scan:
    if root == home.path:
        raise UserError(
            f"the project {root} is also the home of its runs; set RUNYARD_HOME to another folder."
        )
    return scan_project(root, tracked, {str(home.path), str(cache_dir())}, MARKER)


def _snapshot(home: Home, root: Path, scan: Scan, job_file: Path | None, secrets: Secrets) -> tuple[str, str]:
    """Store the snapshot. Returns its name, and a digest of it without the job file."""
    store = Snapshots(home.path)
    withheld = list(filter(is_secret_file, scan.files))
    learn_from_secret_files(root, [*withheld, *scan.ignored], secrets)
    files: dict[str, SnapshotFile] = {}
    redacted: list[str] = []
    variables: set[str] = set()
    for path in scan.files:
        if path in withheld or not (root / path).exists():
            continue
        content = (root / path).read_bytes()
        variables.update(_VARIABLE.findall(os.fsdecode(content)) if is_source(path) else ())
        stored = os.fsencode(redact(os.fsdecode(content), secrets))
        redacted += [path] if stored != content else []
        files[path] = SnapshotFile(
            sha256=store.add_content(stored), executable=os.access(root / path, os.X_OK)
        )
    links = {path: _link_target(root, path) for path in scan.links}
    snapshot = Snapshot(
        files=files,
        links=links,
        folders=scan.folders,
        data=scan.ignored + scan.large,
        linked=scan.tooling + withheld,
        redacted=redacted,
        variables=sorted(variables),
    )
    _report("large data, which the job reads in place", scan.large)
    _report("the secrets in", [path for path in withheld + redacted if root / path != job_file])
    code = {
        path: entry for path, entry in (files | links).items() if root / path != job_file and not is_log(path)
    }
    return store.add(snapshot), hashlib.sha256(msgspec.json.encode(code)).hexdigest()[:20]


def _link_target(root: Path, path: str) -> str:
    """A link within the project stays relative, so that it points into the copy."""
    target = Path(os.path.normpath((root / path).parent / os.readlink(root / path)))
    return os.path.relpath(target, (root / path).parent) if target.is_relative_to(root) else str(target)


def _report(what: str, paths: list[str]) -> None:
    if paths:
        shown = ", ".join(paths[:5]) + (f" and {len(paths) - 5:,} more" if len(paths) > 5 else "")
        notice(f"note: the code snapshot leaves out {what}: {shown}")


def ask_git(root: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
    try:
        result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(result.stdout) if result.returncode == 0 else ""


def tracked_files(root: Path) -> list[str]:
    return ask_git(root, "ls-files", "-z").split("\0")[:-1]


def uncommitted_changes(root: Path, leave_out: Callable[[str], bool]) -> str:
    changed = ask_git(root, "diff", "--name-only", "--no-renames", "--relative", "-z", "HEAD").split("\0")[
        :-1
    ]
    excluded = [f":(exclude,literal){path}" for path in changed if leave_out(path)]
    plain = ["--no-ext-diff", "--no-textconv", "--no-color"]
    return ask_git(root, "diff", *plain, "HEAD", "--", ".", *excluded) if changed else ""
