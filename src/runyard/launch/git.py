"""What git knows about a project. Without git, or outside a repository, every answer is empty."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path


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
