"""Captures a project's code at submission, byte for byte, and for no more readers than it had."""

import hashlib
import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.places import cache_dir
from runyard.base.readers import Readers, covers, narrowest, own_readers, readers_of
from runyard.base.units import first_few
from runyard.launch.project.clean_files import CleanFiles
from runyard.launch.project.in_place import without_outputs
from runyard.launch.project.personal_files import is_home_or_above, personal_in
from runyard.launch.project.scan import MAX_FILE_SIZE, Scan, scan_project
from runyard.spec.notify import addresses_in
from runyard.spec.secret_files import is_secret_file, learn_from_secret_files, redact, text_in, written_in
from runyard.spec.secrets import Secrets
from runyard.store.home import MARKER, Home
from runyard.store.records import Code
from runyard.store.snapshots import Snapshot, SnapshotFile, Snapshots, is_log, is_script

_PROJECT_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg")


def capture(
    home: Home,
    directory: Path,
    job_file: Path | None,
    secrets: Secrets,
    *,
    in_place: bool,
    named: Sequence[str] = (),
) -> tuple[Code, str]:
    """The code, and its uncommitted changes to tracked files."""
    if not directory.is_dir():
        raise UserError(f"the job's folder {directory} does not exist.")
    root = project_root(directory)
    # A repository of a home folder holds settings, which do not belong in a patch.
    commit = None if is_home_or_above(root) else ask_git(root, "rev-parse", "HEAD").strip() or None
    tracked = tracked_files(root) if commit else []
    name = digest = None
    learn_from_secret_files(directory, os.listdir(directory), secrets)
    if not (in_place and home.path in (root, directory)):
        scan = _scan(home, root, tracked, named)
        if directory != root and directory.relative_to(root).as_posix() not in scan.folders:
            root, commit = directory, None  # the job starts in a folder that the project ignores
            scan = _scan(home, root, [], named)
        scan = without_outputs(scan, home, root, directory, tracked, named) if in_place else scan
        name, digest = _snapshot(home, root, scan, job_file, secrets)
    name, sources = (None, name) if in_place else (name, None)
    if commit is None:
        return Code(root=str(root), snapshot=name, sources=sources, digest=digest), ""
    patch = uncommitted_changes(root, leave_out=lambda path: _is_private(root, path, home))
    code = Code(
        root=str(root),
        snapshot=name,
        sources=sources,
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


def _scan(home: Home, root: Path, tracked: list[str], named: Sequence[str]) -> Scan:
    if root == home.path:
        raise UserError(
            f"the project {root} is also the home of its runs; set RUNYARD_HOME to another folder."
        )
    if is_home_or_above(root):
        notice(
            f"note: {root} is not a project folder, so only its scripts and those that the command names "
            "are recorded."
        )
    return scan_project(root, tracked, {str(home.path), str(cache_dir())}, MARKER, personal_in(root, named))


def _snapshot(home: Home, root: Path, scan: Scan, job_file: Path | None, secrets: Secrets) -> tuple[str, str]:
    """Store the snapshot. Returns its name, and a digest of it without the job file."""
    store = Snapshots(home.path)
    withheld = list(filter(is_secret_file, scan.files))
    learn_from_secret_files(root, [*withheld, *scan.ignored], secrets)
    files: dict[str, SnapshotFile] = {}
    secret: list[str] = []
    redacted: list[str] = []
    folders = _readers_of_folders(root, scan.folders, store)
    clean = CleanFiles(root)
    known = [os.fsencode(value) for _, value in secrets.distinctive()]
    for path in scan.files:
        if path in withheld or not (root / path).exists():
            continue
        content = (root / path).read_bytes()
        readers = narrowest([folders[path.rpartition("/")[0]], own_readers(root / path)])
        webhooks = addresses_in(text_in(content)) if path.endswith((".yaml", ".yml")) else {}
        secrets.values |= webhooks
        if (root / path == job_file or webhooks) and (
            hidden := _without_secrets(content, secrets)
        ) != content:
            content = hidden  # its settings are recorded with markers too, so the run can be packed
            redacted.append(path)
        if any(value in content for value in known) or clean.holds_secret(content):
            readers = "owner"
            secret.append(path)
        files[path] = SnapshotFile(
            sha256=store.add_content(content, readers),
            executable=os.access(root / path, os.X_OK),
            readers=readers,
        )
    clean.save()
    closed: dict[str, Readers] = {folder: readers for folder, readers in folders.items() if readers != "all"}
    links = {path: _link_target(root, path) for path in scan.links}
    snapshot = Snapshot(
        files=files,
        links=links,
        folders=scan.folders,
        data=scan.ignored + scan.large,
        linked=scan.tooling + withheld,
        secret=secret,
        redacted=redacted,
        closed=closed,
        owner=os.getuid() if closed else None,
    )
    _report("the code snapshot leaves out large data, which the job reads in place", scan.large)
    _report(
        "the code snapshot leaves out the secrets in", [path for path in withheld if root / path != job_file]
    )
    _report("only you can read the run's files, and `pack` will stop, since there is a secret in", secret)
    contents = {path: msgspec.structs.replace(entry, readers="all") for path, entry in files.items()}
    logs = {path for path, entry in files.items() if is_log(path) and not entry.executable}
    code = {
        path: entry
        for path, entry in (contents | links).items()
        if (root / path != job_file or is_script(path)) and path not in logs
    }
    return store.add(snapshot), hashlib.sha256(msgspec.json.encode(code)).hexdigest()[:20]


def _is_private(root: Path, path: str, home: Home) -> bool:
    """Whether a file is for fewer readers than the run's folder, where its changes would be recorded."""
    run, file = home.path / "run", root / path
    if is_secret_file(path) or not covers(readers_of(file, run), readers_of(root, run)):
        return True
    try:
        is_small = file.is_file() and file.stat().st_size <= MAX_FILE_SIZE
        return is_small and bool(written_in(text_in(file.read_bytes())).values)
    except OSError:
        return True


def _readers_of_folders(root: Path, folders: list[str], store: Snapshots) -> dict[str, Readers]:
    found = {"": readers_of(root, store.path)}
    for folder in sorted(folders, key=len):
        found[folder] = narrowest([found[folder.rpartition("/")[0]], own_readers(root / folder)])
    return found


def _without_secrets(job_file: bytes, secrets: Secrets) -> bytes:
    return os.fsencode(secrets.hide_known(os.fsdecode(job_file)))


def _link_target(root: Path, path: str) -> str:
    """A link within the project stays relative, so that it points into the copy."""
    target = Path(os.path.normpath((root / path).parent / os.readlink(root / path)))
    return os.path.relpath(target, (root / path).parent) if target.is_relative_to(root) else str(target)


def _report(what: str, paths: list[str]) -> None:
    if paths:
        notice(f"note: {what}: {first_few(paths)}")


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
