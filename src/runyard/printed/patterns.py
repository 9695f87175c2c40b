"""The `metrics:` patterns of a job: reading lines with them, and suggesting one."""

import re
from collections import Counter
from collections.abc import Iterable

from runyard.printed.bars import bar_in
from runyard.printed.layout import COUNTERS
from runyard.printed.lines import Ranks
from runyard.printed.names import role_of
from runyard.printed.numbers import TOKEN, number_in
from runyard.store.metrics import Row, StepCounter


class PatternReader:
    def __init__(self, patterns: Iterable[str], first_step: int = 1) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._steps = StepCounter(first_step)
        self._ranks = Ranks()
        self.remarks: list[str] = []

    def read(self, lines: Iterable[str]) -> list[Row]:
        return self._rows_in(self._ranks.of_rank_zero(lines))

    def finish(self) -> list[Row]:
        return self._rows_in(self._ranks.finish())

    def _rows_in(self, lines: Iterable[tuple[str, str]]) -> list[Row]:
        found = (self._values_in(printed.strip()) for printed, _ in lines)
        return [self._steps.row(values) for values in found if values]

    def _values_in(self, line: str) -> dict[str, float]:
        values = {}
        for pattern in self._patterns:
            for match in pattern.finditer(line):
                for name, text in match.groupdict().items():
                    if text and (value := number_in(text.rstrip("%,."))) is not None:
                        values[name.replace("__", "/")] = value
        return values


def suggest_pattern(lines: Iterable[str]) -> tuple[str, str] | None:
    """A pattern, and a line that it reads: of the lines whose fractions change, the commonest kind."""
    kinds: dict[tuple[str, ...], list[list[str]]] = {}
    for line in lines:
        if len(line) < 300 and line.replace("\t", " ").isprintable() and bar_in(line) is None:
            parts = TOKEN.split(line.strip())
            kinds.setdefault(tuple(" ".join(gap.split()) for gap in parts[::2]), []).append(parts)
    for kind in sorted(kinds.values(), key=len, reverse=True):
        if (pattern := _pattern_for(kind)) is not None:
            return pattern, "".join(kind[-1])
    return None


def _pattern_for(kind: list[list[str]]) -> str | None:
    pieces, names, has_value, end = [], Counter[str](), False, 0
    for place in range(1, len(kind[0]), 2):
        gap, tokens = kind[-1][place - 1], [parts[place] for parts in kind]
        pieces.append(r"\s+".join(re.escape(word).replace("'", ".") for word in re.split(r"\s+", gap)))
        values = [number for token in tokens if (number := number_in(token.rstrip("%"))) is not None]
        if len(values) < len(tokens) or len(set(map(repr, values))) < 2:
            pieces.append(r"\S+")
            continue
        is_count = all(type(value) is int for value in values)
        name = (re.findall(r"[A-Za-z]\w*", gap, re.ASCII) or ["value"])[-1].lower()
        if is_count and not names["step"] and (values == sorted(set(values)) or role_of(name) in COUNTERS):
            name = "step"
        names[name] += 1
        pieces.append(
            rf"(?P<{name}{names[name] if names[name] > 1 else ''}>[-+.\w]+)" + "%" * tokens[-1].endswith("%")
        )
        has_value, end = has_value or not is_count, len(pieces)
    return "".join(pieces[:end]) if has_value else None
