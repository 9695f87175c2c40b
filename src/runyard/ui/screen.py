"""What a terminal would show of a log: no colours, and each progress bar as it was last drawn."""

import re
from dataclasses import dataclass

_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-Z\\^-~])"
_CONTROL = re.compile(rf"({_ESCAPE}|\x08+|[\x00-\x07\x0b-\x1f])")
_ESCAPE_BYTES = re.compile(_ESCAPE.encode())
_MOVE = re.compile(r"\x1b\[(\d{0,4})([A-GJK])")
_TALLEST = 200  # no terminal lets the cursor go further up


def without_escapes(content: bytes) -> bytes:
    return _ESCAPE_BYTES.sub(b"", content) if b"\x1b" in content else content


@dataclass(slots=True)
class Row:
    line: int  # of the log: the last one that wrote here
    text: str = ""


class Screen:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._row = self._column = 0

    def write(self, line: int, text: str) -> None:
        """One line of the log, without its end."""
        for place, part in enumerate(_CONTROL.split(text)):
            if place % 2:
                self._control(line, part)
            elif part:
                row, end = self._current(line), self._column + len(part)
                row.text = row.text[: self._column].ljust(self._column) + part + row.text[end:]
                row.line, self._column = line, end
        self._current(line)
        self._row, self._column = self._row + 1, 0

    def _current(self, line: int) -> Row:
        if self._row >= len(self.rows):
            self._row = len(self.rows)
            self.rows.append(Row(line))
        return self.rows[self._row]

    def _control(self, line: int, code: str) -> None:
        if code == "\r":
            self._column = 0
        elif code[0] == "\b":
            self._column = max(0, self._column - len(code))
        elif move := _MOVE.fullmatch(code):
            self._move(line, move[2], int(move[1] or 0))

    def _move(self, line: int, kind: str, given: int) -> None:
        row, amount = self._current(line), max(given, 1)
        if kind in "EF":
            self._column = 0
        if kind in "AF":
            self._row -= min(amount, _TALLEST)
            if self._row < 0:  # above where the reading began
                self.rows[:0] = [Row(line) for _ in range(-self._row)]
                self._row = 0
        elif kind in "BE":
            self._row = min(self._row + amount, len(self.rows))
        elif kind in "CDG":
            column = {"C": self._column + amount, "D": self._column - amount, "G": amount - 1}[kind]
            self._column = min(max(column, 0), len(row.text) + _TALLEST)
        elif given == 0:
            row.text = row.text[: self._column]
            if kind == "J":
                del self.rows[self._row + 1 :]
        elif kind == "K":
            row.text = "" if given == 2 else " " * self._column + row.text[self._column :]
