"""The secrets that go with recorded code."""

import os
import re
from pathlib import Path

from runyard.base.errors import UserError
from runyard.spec import notify
from runyard.spec.secret_files import entries_of, is_secret_file, learn_from_secret_files, text_in, written_in
from runyard.spec.secrets import MARKER, Secrets, marker
from runyard.store.records import Code
from runyard.store.run import Run
from runyard.store.snapshots import Snapshots, is_source


def learn_secrets(run: Run, code: Code | None, secrets: Secrets, job_file: str | None) -> dict[str, bytes]:
    """Take in those of the project's files. Returns each file that was stored with markers, revealed."""
    if code is None or code.stored is None:
        return {}
    store, root = Snapshots(run.path.parent), Path(code.root)
    snapshot = store.read(code.stored)
    left_out = list(filter(is_secret_file, snapshot.linked + snapshot.data))
    learn_from_secret_files(root, left_out, secrets)
    for path in snapshot.secret:
        for name, value in written_in(
            text_in(store.content(snapshot.files[path], root / path))
        ).values.items():
            secrets.add(name, value)
    revealed = {}
    for path in snapshot.redacted if code.snapshot else ():
        original = root / path
        stored = os.fsdecode(store.content(snapshot.files[path], original))
        today = os.fsdecode(original.read_bytes()) if os.path.isfile(original) else ""
        entries = {name.upper(): value for file in left_out for name, value in entries_of(root / file)}
        own = written_in(today).values | _values_behind(stored, today)
        for name, value in own.items():
            secrets.add(name, value)
        text = Secrets(entries | own).reveal(stored)
        unresolved = secrets.unresolved(text.encode(errors="replace").decode())
        lacking = [name for name in unresolved if marker(name) not in today]  # else the author wrote it
        lacking = [name for name in lacking if not name.startswith(notify.PREFIX)]  # no job needs a webhook
        if lacking and is_source(path) and str(original) != job_file:
            raise UserError(
                f"the recorded {path} held a secret that runyard does not keep, and the current file does "
                "not have it. "
                f"Set the variable {' and '.join(lacking)}, or use --code current."
            )
        revealed[path] = os.fsencode(secrets.reveal(text))
    return revealed


def has_secret_in_code(run: Run, code: Code | None) -> bool:
    if code is None or code.stored is None:
        return False
    snapshot = Snapshots(run.path.parent).read(code.stored)
    return bool(snapshot.secret or snapshot.redacted)


def _values_behind(stored: str, today: str) -> dict[str, str]:
    """What today's file has in the place of each marker, where the text around it leaves no doubt."""
    if (values := _filled_in(stored, today)) is not None:
        return values
    values = {}
    for line in filter(MARKER.search, stored.splitlines()):
        fits = [found for other in today.splitlines() if (found := _filled_in(line, other))]
        if len(fits) == 1 and MARKER.sub("", line).strip():
            values |= fits[0]
    return values


def _filled_in(template: str, text: str) -> dict[str, str] | None:
    first, *rest = MARKER.split(template)
    if not text.startswith(first):
        return None
    values, at = {}, len(first)
    for name, following in zip(rest[::2], rest[1::2], strict=True):
        end = text.find(following, at + 1) if following else len(text)
        if end < 0 or not re.fullmatch(r"[^\n]+|-----BEGIN .*", text[at:end], re.DOTALL):
            return None
        values[name], at = text[at:end], end + len(following)
    return values if at == len(text) else None
