"""`python -m runyard.worker train ATTEMPT_FOLDER`, or `OPERATION REQUEST_FD REPLY_FD` for one request."""

import importlib
import os
import signal
import sys
from typing import Any

import msgspec

from runyard.base.allocator import ask_for_huge_pages
from runyard.base.errors import RunyardError
from runyard.spec.job import is_own_recipe
from runyard.train.memory import is_out_of_memory
from runyard.worker.exit import exit_with


def answer(operation: str, request_descriptor: int, reply_descriptor: int) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # unwinding removes half-written cache entries
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with open(request_descriptor, "rb") as asked:
        request = msgspec.json.decode(asked.read())
    code = 0
    try:
        reply = {"result": _handle(operation, request)}
    except RunyardError as error:
        code = error.exit_code
        reply = {"error": str(error).encode(errors="backslashreplace").decode(), "exit_code": code}
    with open(reply_descriptor, "wb") as answered:
        answered.write(msgspec.json.encode(reply))
    return code


def _handle(operation: str, request: dict[str, Any]) -> object:
    if is_own_recipe(request.get("recipe")):  # before its module is imported, which may load a model
        from runyard.data.hub_watch import watch_downloads
        from runyard.store.run import Run

        watch_downloads(Run(request["run"]).record().revisions if request.get("run") else {})
    try:
        return importlib.import_module(f"runyard.worker.{operation}").handle(request)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Lower --count or --length" if operation == "sample" else "Lower train.micro_batch_size"
        raise RunyardError(f"out of memory. {remedy}, or use a machine with more.") from None


def tune_before_torch_loads() -> None:
    ask_for_huge_pages()
    if "OMP_WAIT_POLICY" not in os.environ:
        # By default a waiting thread spins for milliseconds, on the core that a busy machine needs.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def main(operation: str, *arguments: str) -> int:
    tune_before_torch_loads()
    if operation == "train":
        from runyard.worker.train import train

        return train(*arguments)
    return answer(operation, *map(int, arguments))


if __name__ == "__main__":
    exit_with(lambda: main(*sys.argv[1:]))
