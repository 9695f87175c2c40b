"""Finds the metrics of an unchanged script, in what it prints and in its output folder."""

import contextlib
import re
from collections.abc import Callable, Iterable

from runyard.base.files import file_stamp
from runyard.printed import metrics_file
from runyard.printed.lines import Lines
from runyard.printed.names import MOST_NAMES, is_plain_result
from runyard.printed.patterns import PatternReader
from runyard.printed.reader import Reader
from runyard.store.metrics import SCRAPED, MetricsWriter, Row, StepCounter
from runyard.store.run import Attempt

_PIECE = 1 << 16  # read at once, which bounds the rows in memory
_MAY_HOLD_NUMBER = re.compile(rb"\d|nan|inf", re.IGNORECASE).search


class Scraper:
    def __init__(
        self, attempt: Attempt, patterns: list[str], first_step: int, settings: Iterable[str] = ()
    ) -> None:
        """With `patterns`, nothing is guessed. `settings` are the names in the job's config."""
        self._attempt = attempt
        self._lines = Lines()
        self._reader = PatternReader(patterns, first_step) if patterns else Reader(first_step, settings)
        self._source = "pattern" if patterns else ""
        self._file_steps = StepCounter(first_step)
        self._writers: dict[str, MetricsWriter] = {}  # by source
        self._names = {"step"}
        self._left_out = ""  # the first such name
        self._last_step = 0
        self._file_fault = self._text_fault = ""
        self._output = attempt.run.output_dir
        self._metrics_file_stamp = file_stamp(self._output / "metrics.json")

    def feed(self, chunk: bytes) -> None:
        for start in range(0, len(chunk), _PIECE):
            piece = chunk[start : start + _PIECE]
            if len(piece) == _PIECE and not _MAY_HOLD_NUMBER(piece):  # a flood must not slow the job down
                piece = piece[: piece.find(b"\n") + 1] + piece[piece.rfind(b"\n") + 1 :]
            try:
                self._write(self._reader.read(self._lines.feed(piece)), self._source)
            except Exception as error:  # no text that a job prints may end it
                self._text_fault = repr(error)

    def poll_files(self) -> None:
        self._read_metrics_file()

    def finish(self, say: Callable[[str], None]) -> None:
        self.feed(b"\n")
        self._write(self._reader.finish(), self._source)
        self.poll_files()
        if self._text_fault:
            say(
                "warning: some printed metrics may be missing, because of a bug in runyard: "
                f"{self._text_fault}"
            )
        for remark in self._reader.remarks:
            say(f"warning: {remark}.")
        if self._left_out:
            say(
                f"warning: the log has over {MOST_NAMES:,} names of metrics, so {self._left_out} and later "
                "ones were left out. `runyard metrics RUN --pattern` reads those that you name."
            )
        if self._file_fault:
            say(f"warning: {metrics_file.NAME} gave no metrics: {self._file_fault}.")
        for writer in self._writers.values():
            with contextlib.suppress(OSError):
                writer.close()

    def _read_metrics_file(self) -> None:
        path = self._output / metrics_file.NAME
        if (stamp := file_stamp(path)) == self._metrics_file_stamp:
            return
        try:
            rows = metrics_file.read_metrics_file(path, self._file_steps, self._last_step)
        except OSError:
            return
        except metrics_file.UnreadableMetrics as error:  # it may be half written, so this waits for the end
            rows, self._file_fault = [], str(error)
        else:
            self._file_fault = ""
        self._metrics_file_stamp = stamp
        self._write(rows, metrics_file.NAME)

    def _write(self, rows: list[Row], source: str = "") -> None:
        for row in rows:
            for name in (name for name in row if name not in self._names):
                # A file or a pattern is no guess, and a name such as `val_loss` has room of its own.
                if source or len(self._names) <= MOST_NAMES * (1 + is_plain_result(name)):
                    self._names.add(name)
                else:
                    self._left_out = self._left_out or name
            self._last_step = max(self._last_step, row["step"])
        kept = [{name: row[name] for name in row if name in self._names} for row in rows]
        if kept := [row for row in kept if len(row) > 1]:
            with contextlib.suppress(OSError):  # a full disk shows in the log's own failure
                if source not in self._writers:
                    self._writers[source] = MetricsWriter(self._attempt, SCRAPED, source)
                self._writers[source].write_rows(kept)
