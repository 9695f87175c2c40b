"""Finds the metrics of an unchanged script, in what it prints and in its output folder."""

import ast
import contextlib
import json
import re
from pathlib import Path
from typing import Any

from runyard.base.files import file_stamp
from runyard.store.metrics import SCRAPED, MetricsWriter, Row, StepCounter, numbers_in
from runyard.store.run import Attempt

LONGEST_LINE = 1 << 16
MOST_NAMES = 1000  # a script that prints ids as names must not grow the record without end
_LARGEST_METRICS_FILE = 10 << 20

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\.\d+(?:e[-+]?\d+)?|nan|inf)"
_PAIR = re.compile(
    rf"(?<![\w/.@?&-])([A-Za-z_][\w/.@-]{{0,80}}) ?= ?(?:tensor\()?({_NUMBER})"
    rf"(?!,\d)(?:%|/\d+)?(?=[\s,;|)\]}}]|\.?$|\. )",
    re.IGNORECASE,
)
_LINE_END = re.compile(r"[\r\n]")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# argparse's settings; PyTorch's own log.
_NO_RESULTS = re.compile(r"Namespace\(|\[[IWE]\d{3,4} \d\d:\d\d:\d\d")
_SPLITS = ("train", "validation", "valid", "val", "eval", "test")


class Scraper:
    def __init__(self, attempt: Attempt, patterns: list[str], first_step: int) -> None:
        self._attempt = attempt
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._steps = StepCounter(first_step)
        self._file_steps = StepCounter(first_step)
        self._writer: MetricsWriter | None = None
        self._names: set[str] = set()
        self._last_step = 0
        self._partial = b""
        self._in_traceback = False
        self._output = attempt.run.output_dir
        self._metrics_file_stamp = file_stamp(self._output / "metrics.json")
        self._older_events = set(self._event_files())
        self._event_offsets: dict[Path, int] = {}

    def feed(self, chunk: bytes) -> None:
        text = self._partial + chunk
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, self._partial = text[:end], text[end:][:LONGEST_LINE]
        if self._patterns or b"=" in lines or b"{" in lines or self._in_traceback or b"Traceback" in lines:
            found = map(self._values_in, filter(None, _LINE_END.split(lines.decode(errors="replace"))))
            self._write([self._steps.row(values) for values in found if values])

    def poll_files(self) -> None:
        for path in self._event_files():
            if path not in self._older_events:
                self._read_events(path)
        self._read_metrics_file()

    def finish(self) -> None:
        self.feed(b"\n")
        self.poll_files()
        if self._writer is not None:
            with contextlib.suppress(OSError):
                self._writer.close()

    def _read_events(self, path: Path) -> None:
        from runyard.launch.supervisor.tensorboard_events import read_scalars

        # Keras and others write one name into a folder for each split.
        split = path.parent.name if path.parent.name in _SPLITS else ""
        for scalars, offset in read_scalars(path, self._event_offsets.get(path, 0)):
            self._event_offsets[path] = offset
            named = [
                (step, f"{split}/{tag}" if split and "/" not in tag else tag, value)
                for step, tag, value in scalars
            ]
            self._write([{name: value, "step": step} for step, name, value in named])

    def _read_metrics_file(self) -> None:
        path = self._output / "metrics.json"
        stamp = file_stamp(path)
        if stamp == self._metrics_file_stamp or stamp[0] > _LARGEST_METRICS_FILE:
            return
        with contextlib.suppress(OSError, ValueError, RecursionError):  # it may be half written
            content = json.loads(path.read_bytes())
            self._metrics_file_stamp = stamp
            if isinstance(content, dict):  # the latest results, so they belong after all that came before
                row = self._file_steps.row(numbers_in(content))
                self._write([{**row, "step": max(row["step"], self._last_step)}])
            elif isinstance(content, list):  # a whole history, written again each time
                steps = StepCounter()
                self._write([steps.row(numbers_in(item)) for item in content if isinstance(item, dict)])

    def _values_in(self, line: str) -> dict[str, float]:
        if self._in_traceback and line.startswith(" "):  # source lines, whose `x = 1` is no metric
            return {}
        self._in_traceback = line.startswith("Traceback (most recent call last)")
        line = _COLOUR.sub("", line[:LONGEST_LINE]).strip()
        values = _mapping_in(line) if line.startswith("{") else {}
        if not values and "=" in line and not _NO_RESULTS.search(line):
            values = {name: _number(text) for name, text in _PAIR.findall(line)}
        for pattern in self._patterns:
            for match in pattern.finditer(line):
                found = {name: text.rstrip("%,.") for name, text in match.groupdict().items() if text}
                values |= {
                    name.replace("__", "/"): _number(text) for name, text in found.items() if _is_number(text)
                }
        return values

    def _write(self, rows: list[Row]) -> None:
        for row in rows:
            if len(self._names) < MOST_NAMES:
                self._names.update(row)
            self._last_step = max(self._last_step, row["step"])
        kept = [{name: row[name] for name in row if name in self._names} for row in rows]
        if kept := [row for row in kept if len(row) > 1]:
            with contextlib.suppress(OSError):  # a full disk shows in the log's own failure
                self._writer = self._writer or MetricsWriter(self._attempt, SCRAPED)
                self._writer.write_rows(kept)

    def _event_files(self) -> list[Path]:
        return sorted(self._output.rglob("*tfevents*"))


def _mapping_in(line: str) -> dict[str, float]:
    """JSON, or a printed Python dict such as Hugging Face's Trainer logs."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            content: Any = parse(line)
            return numbers_in(content) if isinstance(content, dict) else {}
    return {}


def _is_number(text: str) -> bool:
    return re.fullmatch(_NUMBER, text, re.IGNORECASE) is not None


def _number(text: str) -> float:
    return int(text) if len(text) < 19 and text.lstrip("+-").isdigit() else float(text)
