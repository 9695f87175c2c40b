"""`ls --watch`."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from runyard.cli.selection import Selection
from runyard.store.query.live import Follower
from runyard.store.status import LIVE, Summary

_SECONDS = 1.0


def watch_runs(
    selection: Selection,
    arranged: Callable[[list[Summary]], list[Summary]],
    table: Callable[[list[Summary]], str],
) -> None:
    """Until no run is live. A terminal's table is redrawn; elsewhere one is printed when a status changes."""
    console, follower, printed = Console(), Follower(), None
    is_redrawn = console.is_terminal and not console.is_dumb_terminal
    display = Live(console=console, auto_refresh=False, transient=True, vertical_overflow="crop")
    with display if is_redrawn else contextlib.nullcontext():
        while True:
            summaries = [one.summary for one in follower.look(selection.runs()) if one.summary]
            statuses = [summary.state.status for summary in summaries]
            if not any(status in LIVE for status in statuses):
                return
            counts = ", ".join(f"{number} {status}" for status, number in Counter(statuses).items())
            rows = arranged(summaries)
            if is_redrawn:
                shown = _fitting(rows, console.height - 3)
                hidden = f" ({len(rows) - len(shown):,} rows do not fit)" if len(shown) < len(rows) else ""
                text = f"{table(shown) if shown else ''}\n{counts}{hidden}"
                display.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
            elif statuses != printed:
                print(f"{table(rows) if rows else ''}\n{counts}\n", flush=True)
                printed = statuses
            time.sleep(_SECONDS)


def _fitting(rows: list[Summary], room: int) -> list[Summary]:
    """In their order. Where there are too many, the running ones stay."""
    kept = sorted(range(len(rows)), key=lambda place: rows[place].state.status != "running")[: max(room, 1)]
    return [rows[place] for place in sorted(kept)]
