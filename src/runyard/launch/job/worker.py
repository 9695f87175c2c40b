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
from runyard.launch.job.variables import place_of, search_path
from runyard.launch.project.workspace import Workspace
from runyard.spec.secrets import Secrets
from runyard.spec.template import env_of
from runyard.store.run import Run


def worker_command(*arguments: str) -> list[str]:
    # -P keeps a user's `tokenize.py` or `random.py` from hiding the standard library's.
    return [sys.executable, "-P", "-m", "runyard.worker", *arguments]


def call_worker(
    operation: str,
    request: Mapping[str, Any],
    *,
    code_in: Path | None = None,
    env: Mapping[str, str] | None = None,
    secrets: Secrets | None = None,
    stdout: int = 2,
) -> Any:
    """Run `operation` and return its result. `code_in` is the folder with the user's own recipe.

    What the worker prints goes to the descriptor `stdout`.
    The worker reads the request from one file descriptor, which has no name because it can hold secrets,
    and writes `{"result": ...}` or `{"error": ..., "exit_code": ...}` to another.
    """
    secrets = secrets or Secrets.from_environment()
    environment = {**os.environ, "PYTHONHASHSEED": "0", **secrets.reveal(dict(env or {}))}
    if code_in is not None:
        environment["PYTHONPATH"] = search_path(str(code_in), environment.get("PYTHONPATH"))
    with tempfile.TemporaryFile() as asked, tempfile.TemporaryFile() as answered:
        asked.write(msgspec.json.encode(secrets.reveal(dict(request))))
        asked.seek(0)
        descriptors = (asked.fileno(), answered.fileno())
        command = worker_command(operation, *map(str, descriptors))
        code = subprocess.run(
            command, cwd=code_in, env=environment, stdout=stdout, pass_fds=descriptors
        ).returncode
        answered.seek(0)
        content = answered.read()
    if not content:
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        raise RunyardError(f"the worker {ending} during '{operation}'.")
    reply = msgspec.json.decode(content)
    if "error" in reply:
        raise (UserError if reply["exit_code"] == UserError.exit_code else RunyardError)(
            secrets.scrub(reply["error"])
        )
    return reply["result"]


def call_worker_for(
    run: Run, operation: str, request: Mapping[str, Any], secrets: Secrets | None = None, stdout: int = 2
) -> Any:
    """Call the worker with the variables and the code that `run` itself has."""
    record = run.record()
    code_in, env = place_of(record.job, Workspace.of(run, record.code)) if record.code else (None, {})
    return call_worker(
        operation, request, code_in=code_in, env={**env_of(record.job), **env}, secrets=secrets, stdout=stdout
    )
