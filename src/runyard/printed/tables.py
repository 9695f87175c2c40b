"""Tables: a row for each step under a header, or a box with a row for each name."""

import re

from runyard.printed.layout import COUNTERS
from runyard.printed.names import SPLITS, in_split, role_of, uncapitalised
from runyard.printed.numbers import number_in, quantity_in
from runyard.printed.report import Report

_BARS = re.compile(r"[|│┃]")
_BOXED = re.compile(r"\s*[|│]\s*([^\W\d][^|│]*?)\s*[|│]\s*([^|│]*?)\s*[|│]\s*")
_HEADING = re.compile(r"[^\W\d][\w/@.%() -]{0,40}|#")
_RULE = re.compile(r"[\W_]*")


def _cells(line: str) -> list[list[str]]:
    """The ways in which the line may be divided."""
    if _BARS.search(line):
        return [[cell.strip() for cell in _BARS.split(line.strip().strip("|│┃"))]]
    if "," in line:
        return [[cell.strip() for cell in line.split(",")]]
    return [re.split(r"\s\s+|\t", line.strip()), line.split()]


def _name(heading: str) -> str:
    words = re.findall(r"[\w/@.-]+", heading)
    rest = [word for word in words if word.lower() not in SPLITS]
    if len(words) < 2 or not rest:
        return "".join(words)
    split = next((SPLITS[word.lower()] for word in words if word.lower() in SPLITS), "")
    return in_split("_".join(map(uncapitalised, rest)), split)


class Columns:
    def __init__(self) -> None:
        self._counted: list[list[str]] = []  # the header that has a step or an epoch, divided in each way
        self._once: list[list[str]] = []  # one without holds for one row: more would be classes or models

    def take_header(self, line: str) -> bool:
        if len(line) > 400:
            return False
        ways = [cells for cells in _cells(line) if len(cells) > 1 and all(map(_HEADING.fullmatch, cells))]
        headers = [list(map(_name, cells)) for cells in ways]
        headers = [names for names in headers if len(set(names)) == len(names)]
        headers = [names for names in headers if "result" in map(role_of, names)]
        if counted := [names for names in headers if any(role_of(name) in COUNTERS for name in names[:3])]:
            self._counted = counted
        elif headers:
            self._once = headers
        return bool(headers)

    def row_in(self, line: str) -> Report | None:
        if not (self._counted or self._once) or _RULE.fullmatch(line):
            return None
        once, self._once = self._once, []
        for cells in _cells(line):
            quantities = [quantity_in(cell) for cell in cells]
            for names in (*once, *self._counted):
                if len(names) != len(cells) or 2 * sum(map(bool, quantities)) <= len(cells):
                    continue
                if names in once and (
                    None in quantities[cells[0] == "all" :]
                    or (names[0].lower() in ("class", "label", "fold") and cells[0] != "all")
                ):
                    continue
                split = next((SPLITS[cell.lower()] for cell in cells if cell.lower() in SPLITS), "")
                report = Report()
                for name, quantity in zip(names, quantities, strict=True):
                    if quantity is None:
                        continue
                    if role_of(name) in COUNTERS:
                        report.count(name, quantity)
                    elif quantity.total is None and quantity.unit in ("", "%"):
                        report.values[in_split(name, split)] = quantity.value
                if names in once or report.step is not None or report.epoch is not None:
                    return report
        return None


class Box:
    """As reinforcement learning libraries print. Its step may stand in any row, so it is read whole."""

    _MOST_ROWS = 1000

    def __init__(self) -> None:
        self._report, self._group = Report(), ""

    def take(self, line: str) -> bool:
        if (row := _BOXED.fullmatch(line[:400])) is None:
            return False
        name, value = _name(row[1]), number_in(row[2])
        if name.endswith("/") and not row[2]:
            self._group = name
        elif value is not None and len(self._report.values) < self._MOST_ROWS:
            last = name.rpartition("/")[2]
            self._report.add(last if role_of(last) in COUNTERS else self._group + name, value)
        return True

    def close(self) -> Report | None:
        if not self._report.values:
            return None
        report, self._report, self._group = self._report, Report(), ""
        return report
