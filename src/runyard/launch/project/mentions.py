"""The paths outside a project that its code spells out. They decide what is searched, not what is safe."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from runyard.launch.project.personal_files import is_home_or_above
from runyard.store.snapshots import Snapshot, is_source

_UPWARD = re.compile(rb"\.\./[^\s'\"`$*?{}()\[\]<>|&;,:\\\0]*")
_ABSOLUTE = re.compile(rb"""(?<=['"\s=>])/[\w./@+-]+""")
_JOINED = re.compile(rb"""['"]\s*[,/]\s*['"]""")  # as in os.path.join("..", "data")
_SETTINGS = (".json", ".ini", ".cfg", ".conf", ".gin", ".ipynb")
_LONGEST = 1 << 20


def mentioned_paths(snapshot: Snapshot, copy: Path, root: Path, start: Path) -> list[Path]:
    """As far as each exists, from where the job starts or from its file. `copy` holds the recorded code."""
    unseen = set(snapshot.linked) if is_home_or_above(root) else set()
    found = set()
    for name, text in _texts(snapshot, copy):
        upward = _UPWARD.findall(_JOINED.sub(b"/", text)) if b".." in text else []
        for base in {start, (root / name).parent}:
            found |= {os.path.normpath(base / os.fsdecode(path)) for path in upward}
        found |= {str(root / top) for top in unseen if _is_a_word_of(top, text)}
    existing = set(map(_existing_part, found))
    return sorted(
        path for path in existing if not path.is_relative_to(root) or str(path.relative_to(root)) in unseen
    )


def mentioned_absolute_paths(snapshot: Snapshot, copy: Path) -> set[str]:
    return {os.fsdecode(path) for _, text in _texts(snapshot, copy) for path in _ABSOLUTE.findall(text)}


def _texts(snapshot: Snapshot, copy: Path) -> Iterator[tuple[str, bytes]]:
    for name, entry in snapshot.files.items():
        if is_source(name) or name.endswith(_SETTINGS) or entry.executable:
            with contextlib.suppress(OSError), open(copy / name, "rb") as file:
                yield name, file.read(_LONGEST)


def _is_a_word_of(name: str, text: bytes) -> bool:
    word = os.fsencode(name)
    return word in text and bool(re.search(rb"""(?:['"\s=]|\./)%b['"/\s]""" % re.escape(word), text))


def _existing_part(path: str) -> Path:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return Path(path)
