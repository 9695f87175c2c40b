"""Keeps the record true where a job's code or inputs can change after it was submitted."""

from pathlib import Path

from msgspec.structs import replace

from runyard.base.errors import RunyardError
from runyard.base.files import write_atomic
from runyard.launch.project.fingerprints import Fingerprints, named_paths
from runyard.spec.secrets import Secrets
from runyard.store import records
from runyard.store.home import Home
from runyard.store.run import Attempt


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


def moved_inputs(attempt: Attempt) -> dict[str, str]:
    """The declared inputs that are no longer as recorded, with their new fingerprints."""
    try:
        record = attempt.run.record()
        now = Fingerprints(attempt.run.path.parent).of_inputs(record.job)
    except (RunyardError, OSError):
        return dict.fromkeys(attempt.request().job.inputs or (), "")
    return {entry: fingerprint for entry, fingerprint in now.items() if record.data.get(entry) != fingerprint}
