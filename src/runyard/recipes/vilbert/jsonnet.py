"""Evaluates Jsonnet in a process of its own, since a config can loop for ever or take all memory."""

import contextlib
import functools
import json
import resource
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from runyard.base.errors import UserError

SECONDS = 30
_MEMORY_BYTES = 2 * 2**30


def evaluate(text: str, name: str, variables: Mapping[str, str], *, may_import: bool) -> Any:
    """`name` is shown in errors, and imports start at its folder. `variables` are for `std.extVar`."""
    if "\0" in text:
        raise UserError(f"{name} holds a NUL character, so it is not Jsonnet.")
    reply = json.loads(_ask(json.dumps([name, text, dict(variables), may_import]), name))
    if "error" not in reply:
        return reply["value"]
    problem, *frames = (" ".join(line.split()) for line in reply["error"].strip().splitlines())
    problem = problem.removeprefix("STATIC ERROR: ").removeprefix("RUNTIME ERROR: ").rstrip(".")
    own = next((frame for frame in frames if not frame.startswith("std.jsonnet")), name)
    raise UserError(f"Jsonnet error: {problem}" + ("." if problem.startswith(name) else f", at {own}."))


@functools.lru_cache(maxsize=64)  # a sweep translates each trial
def _ask(request: str, name: str) -> str:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        raise UserError(f"{name} takes over {SECONDS} seconds to evaluate, which is the limit.") from None
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        raise UserError(f"Jsonnet failed on {name}, which may need more than its limit of 2 GB: {reason}")
    return done.stdout


def _refuse_import(_folder: str, _path: str) -> tuple[str, bytes]:
    raise RuntimeError("a config from a URL may import nothing")


def _answer(name: str, text: str, variables: dict[str, str], may_import: bool) -> dict[str, Any]:
    import _jsonnet

    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    imports = {} if may_import else {"import_callback": _refuse_import}
    try:
        return {"value": json.loads(_jsonnet.evaluate_snippet(name, text, ext_vars=variables, **imports))}
    except RuntimeError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    print(json.dumps(_answer(*json.load(sys.stdin))))
