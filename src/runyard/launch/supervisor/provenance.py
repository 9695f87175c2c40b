"""Keeps the record true where a job's code or inputs can change after it was submitted."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from runyard.base.errors import RunyardError
from runyard.base.files import write_atomic
from runyard.base.places import cache_dir
from runyard.base.units import first_few
from runyard.launch.project.changed_data import changed_since
from runyard.launch.project.fingerprints import Fingerprints, named_paths
from runyard.launch.project.workspace import shared_paths
from runyard.spec.secrets import Secrets
from runyard.store import records
from runyard.store.home import Home
from runyard.store.run import Attempt
from runyard.store.snapshots import Snapshots


def record_code_in_place(attempt: Attempt, secrets: Secrets) -> None:
    """A job in place runs the project as it is now, which may have been edited while the job waited."""
    record = attempt.run.record()
    if record.code is None or record.code.sources is None:
        return
    from runyard.launch.project.capture import capture

    file = Path(record.file) if record.file else None
    code, patch = capture(
        Home.of(attempt.run),
        Path(record.job.directory),
        file,
        secrets,
        in_place=True,
        named=named_paths(record.job),
    )
    if code.digest != record.code.digest:
        attempt.ensure_newest()
        attempt.patch_path.unlink(missing_ok=True)
        if patch:
            write_atomic(attempt.patch_path, patch.encode())
        records.write(attempt.path / "request.json", replace(attempt.request(), code=code))
        attempt.run.write_record(replace(record, code=code))


def record_changed_data(attempt: Attempt, say: Callable[[str], None]) -> None:
    """The job reads what its snapshot left out as that is now, which may not be as it was at submission."""
    request = attempt.request()
    if request.code is None or request.code.snapshot is None:
        return
    home, root = attempt.run.path.parent, Path(request.code.root)
    skipped = {str(home), str(cache_dir()), *shared_paths(request.job)}
    changed = changed_since(request.submitted, Snapshots(home).read(request.code.snapshot), root, skipped)
    if changed:
        records.write(attempt.changed_data_path, changed)
        say(f"warning: {first_few(changed)} changed after submission, and the job reads today's.")


def moved_inputs(attempt: Attempt) -> dict[str, str]:
    """The declared inputs that are no longer as recorded, with their new fingerprints."""
    try:
        record = attempt.run.record()
        now = Fingerprints(attempt.run.path.parent).of_inputs(record.job)
    except (RunyardError, OSError):
        return dict.fromkeys(attempt.request().job.inputs or (), "")
    return {entry: fingerprint for entry, fingerprint in now.items() if record.data.get(entry) != fingerprint}
