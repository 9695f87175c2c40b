"""Watches a library's function, so that no fault of the watcher's reaches the script."""

from __future__ import annotations

import _thread
import functools

from . import warn_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_thread_state: Any = _thread._local()


def enclosing() -> Any:
    """The report that a library is passing on to others in this thread, if there is one."""
    return getattr(_thread_state, "report", None)


def safely(place: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except Exception as error:
        warn_of(place, error)
        return None


def watch(
    owner: Any, name: str, before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None
) -> None:
    """`before` takes the call's arguments, and what it returns is `enclosing()` until the call ends.

    `after` takes the result, and then the arguments. A function that this version lacks is left out.
    """
    original = getattr(owner, name, None)
    if original is None:
        return
    place = f"{owner.__name__}.{name}"

    @functools.wraps(original)
    def watched(*arguments: Any, **options: Any) -> Any:
        outer = enclosing()
        report = before and safely(place, lambda: before(*arguments, **options))
        _thread_state.report = report or outer
        try:
            result = original(*arguments, **options)
        finally:
            _thread_state.report = outer
        if after is not None:
            safely(place, lambda: after(result, *arguments, **options))
        return result

    setattr(owner, name, watched)
