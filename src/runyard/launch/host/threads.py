"""Calls that wait side by side.

ThreadPoolExecutor would keep the supervisor from exiting while one of them hangs, and slow every start.
"""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(function: Callable[[T], R], items: Sequence[T], at_once: int) -> list[R]:
    results: dict[int, R] = {}
    errors: list[Exception] = []
    places = iter(range(len(items)))

    def work() -> None:
        try:
            for place in places:
                results[place] = function(items[place])
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in items[:at_once]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[place] for place in range(len(items))]
