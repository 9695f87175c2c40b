"""What lies among a project's files but is the user's own business, and is never stored."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from runyard.store.snapshots import is_source


def is_home_or_above(folder: Path) -> bool:
    return Path.home().resolve().is_relative_to(folder.resolve())


def personal_in(root: Path, named: Iterable[str]) -> Callable[[str], bool]:
    """A test for paths relative to `root`. `named` are the absolute paths in the job's command.

    In a home folder, the code is the source files and packages at its top, and each folder in which the
    command names a source file.
    """
    is_home = is_home_or_above(root)
    if not is_home and any(os.path.exists(root / name) for name in (".git", ".hg")):
        return lambda path: False
    scripts = [Path(path).relative_to(root) for path in named if Path(path).is_relative_to(root)]
    folders = [script.parent for script in scripts if is_source(script.name) and len(script.parts) > 1]
    leading = {
        str(path) for script in scripts if is_source(script.name) for path in (script, *script.parents)
    }

    def is_personal(path: str) -> bool:
        if path in leading:
            return False
        if os.path.basename(path).startswith("."):
            return True
        if not is_home or any(Path(path).is_relative_to(folder) for folder in folders):
            return False
        top = path.partition("/")[0]
        return not (is_source(top) or os.path.exists(root / top / "__init__.py"))

    return is_personal
