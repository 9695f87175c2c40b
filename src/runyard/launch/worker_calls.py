"""Starts the worker, the only process that imports torch, for one request and its reply."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from runyard.base.errors import RunyardError, UserError


def worker_command(*arguments: str) -> list[str]:
    # -P keeps a user's `tokenize.py` or `random.py` from hiding the standard library's.
    return [sys.executable, "-P", "-m", "runyard.worker", *arguments]


def call_worker(
    operation: str,
    request: Mapping[str, Any],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> Any:
    """Run `operation` and return its result. What the worker prints goes to standard error.

    The worker reads the request from one file descriptor, which has no name because it can hold secrets,
    and writes `{"result": ...}` or `{"error": ..., "exit_code": ...}` to another.
    """
    with tempfile.TemporaryFile() as asked, tempfile.TemporaryFile() as answered:
        asked.write(msgspec.json.encode(request))
        asked.seek(0)
        descriptors = (asked.fileno(), answered.fileno())
        command = worker_command(operation, *map(str, descriptors))
        environment = {**os.environ, **(env or {})}
        code = subprocess.run(command, cwd=cwd, env=environment, stdout=2, pass_fds=descriptors).returncode
        answered.seek(0)
        content = answered.read()
    if not content:
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        raise RunyardError(f"the worker {ending} during '{operation}'.")
    reply = msgspec.json.decode(content)
    if "error" in reply:
        raise (UserError if reply["exit_code"] == UserError.exit_code else RunyardError)(reply["error"])
    return reply["result"]
