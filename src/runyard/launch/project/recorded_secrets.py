"""The secrets that go with recorded code."""

import os
from pathlib import Path

from runyard.base.errors import UserError
from runyard.spec.secret_files import learn_from_secret_files, written_in
from runyard.spec.secrets import Secrets, marker
from runyard.store.records import Code
from runyard.store.run import Run
from runyard.store.snapshots import Snapshots, is_source


def learn_secrets(run: Run, code: Code | None, secrets: Secrets, job_file: str | None) -> dict[str, bytes]:
    """Take in those of the project's files. Returns each file that was stored with markers, revealed."""
    if code is None or code.snapshot is None:
        return {}
    store, root = Snapshots(run.path.parent), Path(code.root)
    snapshot = store.read(code.snapshot)
    learn_from_secret_files(root, snapshot.linked + snapshot.data, secrets)
    revealed = {}
    for path in snapshot.redacted:
        original = root / path
        today = os.fsdecode(original.read_bytes()) if os.path.isfile(original) else ""
        own = written_in(today)
        for name, value in own.values.items():
            secrets.add(name, value)
        text = own.reveal(os.fsdecode(store.content(snapshot.files[path], original)))
        unresolved = secrets.unresolved(text.encode(errors="replace").decode())
        lacking = [name for name in unresolved if marker(name) not in today]  # else the author wrote it
        if lacking and is_source(path) and str(original) != job_file:
            raise UserError(
                f"the recorded {path} held a secret that runyard does not keep, and today's lacks it. "
                f"Set the variable {' and '.join(lacking)}, or use --code current."
            )
        revealed[path] = os.fsencode(secrets.reveal(text))
    return revealed
