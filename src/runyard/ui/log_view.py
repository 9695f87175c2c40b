"""A run's logs: pieces of them as a terminal would have left them, and searches."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from runyard.base.errors import UserError
from runyard.base.files import file_stamp
from runyard.spec.secret_files import written_in
from runyard.spec.secrets import Secrets
from runyard.store.run import Run
from runyard.store.tickets import slot_of
from runyard.ui.log_lines import LineIndex, matching_lines
from runyard.ui.screen import Row, Screen

_NOT_LOGS = ("failure", "uncaught")  # records of an error, which the log has too
_ROWS, _FEW_ROWS = 1000, 200  # of a piece
_MOST_BYTES = 4 << 20  # that are read for a piece
_LONGEST_LINE = 1 << 18
_MOST_MATCHES, _LONGEST_SEARCH, _EXCERPT = 200, 500, 300


def log_files(run: Run) -> dict[str, Path]:
    """By a name for people, the newest attempt's first."""
    found = {}
    for attempt in reversed([attempt for attempt in run.attempts() if attempt.number]):
        ranks = {rank: path for rank, path in attempt.rank_logs().items() if path.is_file()}
        for rank, path in ranks.items():
            found[f"attempt {attempt.number}" + (f", rank {rank}" if rank else "")] = path
        for path in sorted(attempt.path.glob("[!.]*.txt")):  # hidden files are not checked for links
            if path not in ranks.values() and not path.name.startswith(_NOT_LOGS) and file_stamp(path)[0]:
                found[f"attempt {attempt.number}, {path.stem}"] = path
        if (slot := slot_of(attempt)) and file_stamp(slot.output_path)[0]:
            found[f"attempt {attempt.number}, Slurm"] = slot.output_path
    return found


def log_piece(
    file: BinaryIO, index: LineIndex, known: Secrets, *, first: int | None = None, before: int | None = None
) -> dict[str, Any]:
    """The rows from a line on, or those before a line. With neither, the last rows.

    They come from the lines `first` up to, but without, `next`. The last piece may yet be redrawn.
    """
    lines = index.line_at(file, index.size - 1) if index.size else 0
    if first is not None and first <= lines:
        rows, end = _rows(file, index, first, lines + 1, _ROWS)
    else:
        end = min(before or lines + 1, lines + 1)
        first, rows = _rows_before(file, index, end)
    hide = _hider([row.text for row in rows], known)
    shown = [(row.line, hide(row.text)) for row in rows]
    return {"first": first, "next": end, "lines": lines, "size": index.size, "rows": shown}


def search_log(file: BinaryIO, words: str, line: int, known: Secrets) -> dict[str, Any]:
    """The first lines that hold the words, and the line from which to go on. `file` stands at `line`."""
    if not 0 < len(words) <= _LONGEST_SEARCH or "\n" in words:
        raise UserError(f"a search must be one line of up to {_LONGEST_SEARCH} characters.")
    found = list(itertools.islice(matching_lines(file, words, line), _MOST_MATCHES + 1))
    hide = _hider([text for _, text in found], known)
    matches = []
    for number, text in found[:_MOST_MATCHES]:
        text = hide(text)
        at = text.lower().find(words.lower())
        if at >= 0:  # else it was part of a secret
            start = max(0, at - _EXCERPT // 3)
            matches.append((number, "…" * (start > 0) + text[start : at + len(words) + _EXCERPT]))
    return {"matches": matches, "next": found[-1][0] if len(found) > _MOST_MATCHES else None}


def _rows_before(file: BinaryIO, index: LineIndex, end: int) -> tuple[int, list[Row]]:
    """Bars that move the cursor up turn many lines into few rows, and then it reads further back."""
    earliest = index.line_at(file, max(0, index.start_of(file, end) - _MOST_BYTES))
    for lines in (_ROWS, 16 * _ROWS, 256 * _ROWS):
        first = max(earliest, end - lines)
        rows, _ = _rows(file, index, first, end, None)
        if len(rows) >= _FEW_ROWS or first == earliest:
            break
    if len(rows) > _ROWS:
        rows = rows[-_ROWS:]
        first = min(row.line for row in rows)
    return first, rows


def _rows(file: BinaryIO, index: LineIndex, first: int, end: int, most: int | None) -> tuple[list[Row], int]:
    """Also gives the first line that was not read."""
    screen, size = Screen(), 0
    file.seek(index.start_of(file, first))
    for line in range(first, end):
        if most and (len(screen.rows) >= most or size > _MOST_BYTES):
            return screen.rows, line
        content = file.readline(_LONGEST_LINE)
        if len(content) == _LONGEST_LINE and not content.endswith(b"\n"):
            content = _end_of_line(file, index, line)
        size += len(content)
        screen.write(line, content.removesuffix(b"\n").decode(errors="replace"))
    return screen.rows, end


def _end_of_line(file: BinaryIO, index: LineIndex, line: int) -> bytes:
    """A bar that was redrawn all day is one line, of which only the end is still on the screen."""
    file.seek(max(0, index.start_of(file, line + 1) - _LONGEST_LINE))
    content = file.read(min(_LONGEST_LINE, index.size - file.tell()))
    redrawn = content.rstrip(b"\r\n").find(b"\r")
    return content[redrawn:] if redrawn >= 0 else "…".encode() + content


def _hider(texts: list[str], known: Secrets) -> Callable[[str], str]:
    """A job's own log is stored without its secrets, but Slurm's is not."""
    whole = "\n".join(texts)
    written = written_in(whole)
    if not written.values and known.hide_known(whole) == whole:
        return str
    return lambda text: written.scrub(known.hide_known(text))
