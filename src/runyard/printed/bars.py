"""Progress bars, which draw one step many times."""

import re
from typing import NamedTuple

from runyard.printed.names import role_of, split_in
from runyard.printed.report import Report

_TQDM = re.compile(
    r"(?:\d{1,3}%(?:\|[^|]*\|)? *(?P<count>\d{1,15})/(?P<total>\d{1,15})"
    r"|(?<![\w.])(?P<endless>\d{1,15})[a-z]+)"
    r" \[\d[\d:]+(?:<[\d:?]+)?, *[^,\]]*(?:, (?P<postfix>(?:[^\[\]]|\[[^\[\]]*\])*))?\]"
)
KERAS = re.compile(
    r"\s*(\d{1,15})/(\d{1,15}) (?:\[[=>.]+\] -|━+|-) (?:ETA: *\S+|\d+m?s)(?: \S+/\w+| - \S+/\w+)*"
)


class Bar(NamedTuple):
    label: str
    done: int
    total: int | None
    postfix: str
    rest: str  # what was printed after it on the same line


def bar_in(line: str) -> Bar | None:
    if " [" not in line or (match := _TQDM.search(line)) is None:
        return None
    total = int(match["total"]) if match["total"] else None
    done, label = int(match["count"] or match["endless"]), line[: match.start()].rstrip(": ")
    return Bar(label, done, total, match["postfix"] or "", line[match.end() :])


class Redraws:
    """Tells a bar's new values from those that it draws again, and finds their place in the bar."""

    def __init__(self) -> None:
        self._shown: dict[bool, dict[str, str]] = {False: {}, True: {}}  # for training and evaluation
        self._done = self._step = 0
        self._lead: int | None = None

    def is_news(self, bar: Bar, report: Report) -> bool:
        """If so, the report gets the bar's step, and loses the evaluation results that are left over."""
        shown = {name: repr(value) for name, value in report.values.items() if role_of(name) != "epoch"}
        is_evaluation = report.split in ("valid", "test") and report.is_evaluation
        before, self._shown[is_evaluation] = self._shown[is_evaluation], shown
        if not is_evaluation:
            self.passes(bar)
        if shown == before:
            return False
        if report.step is None and is_evaluation:
            report.step, report.in_epoch = bar.done, True
        elif report.step is None:
            if self._lead is None:  # a loop over a bar sets its values before the count goes up
                self._lead = int(bar.done == 0)
            self._step = min(max(bar.done + self._lead, self._step + 1), bar.total or 1 << 62)
            report.step, report.total, report.in_epoch = self._step, bar.total, True
            for name in shown:
                if split_in(name) in ("valid", "test") and before.get(name) == shown[name]:
                    del report.values[name]
        return True

    def passes(self, bar: Bar) -> None:
        if bar.done < self._done:
            self._step = 0
        self._done = bar.done
