"""Reads the `train.log` of UnsupervisedMT: whole, cut off, or copied from a web page. Loads without torch."""

import contextlib
import datetime
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_RECORD = re.compile(
    r"(?P<level>[A-Z]+) - (?P<time>\d\d/\d\d/\d\d \d\d:\d\d:\d\d) - "
    r"(?:(?P<days>\d+) days?, )?(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>\d\d) -(?P<message>.*)"
)
_TABLE_ROW = re.compile(
    r"\|(?P<text>.*?)\|(?P<whole>\s+\|)?"
)  # a page's last row, if cut, lacks its second cell
_NUMBER = r"-?(?:\d+\.\d+(?:e[-+]\d+)?|nan|inf)"
_PROGRESS = re.compile(rf"(\d+) -\s+{_NUMBER} sent/s -\s+({_NUMBER}) words/s -(.*)")
_LOSS = re.compile(rf"([A-Z][\w-]*):\s+({_NUMBER})(?= \|\|| -)")  # a number at the very end may be cut
_RATE = re.compile(r"LR enc=(\d\.\d+e[-+]\d\d)")
_SCORE = re.compile(r"(\w+) -> (-?\d+\.\d{6}|nan|inf)")
_SCORE_KEY = re.compile(r"(\w+)_(valid|test)")
_PARAMETER = re.compile(r"(\w+):(?: (.*))?")
_EPOCH_END = re.compile(r"=+ End of epoch (\d+) =+")
_TYPESET = str.maketrans("–—‘’“”", "--''\"\"")  # as mail and forums rewrite them
_OPENING = "Initialized logger"
_OWN_SIGNS = re.compile(
    r"\b(?:back_directions|pivo_directions|lambda_xe_mono): |XE-\w+-\w+: |bleu_\w+_valid\b"
)


@dataclass
class Evaluation:
    epoch: int
    after: int  # the last iteration that the log had shown
    scores: dict[str, float] = field(default_factory=dict)


@dataclass
class TrainLog:
    """One experiment. A restart of it, which appends to the same file, continues it."""

    started: float
    seconds: float = 0.0
    parameters: dict[str, str] = field(default_factory=dict)
    progress: dict[int, dict[str, float]] = field(default_factory=dict)  # by iteration
    evaluations: dict[int, Evaluation] = field(default_factory=dict)  # by epoch
    failure: str = ""
    lines: list[str] = field(default_factory=list)


class _Line(NamedTuple):
    text: str
    record: re.Match[str] | None

    @property
    def message(self) -> str:
        return (self.record["message"] if self.record else self.text).strip()


def looks_like_log(text: str) -> bool:
    return any(line.record for line in _lines(text)) and _OWN_SIGNS.search(text) is not None


def parse_logs(text: str) -> list[TrainLog]:
    """A page may hold several experiments."""
    sections: list[list[_Line]] = []
    for line in _lines(text):
        if line.record and (not sections or _OPENING in line.text):
            sections.append([])
        if sections:
            sections[-1].append(line)
    logs: list[TrainLog] = []
    for section in sections:
        parameters = _parameters(section)
        folder = parameters.get("dump_path")
        if not (logs and folder and folder == logs[-1].parameters.get("dump_path")):
            logs.append(TrainLog(started=_start_time(section[0])))
        logs[-1].parameters = logs[-1].parameters | parameters
        _read_section(section, logs[-1])
    return logs


def _lines(text: str) -> Iterator[_Line]:
    """Of a page's table, only the rows that belong to a log."""
    lines = [line.rstrip() for line in text.translate(_TYPESET).split("\n")]
    rows = [_TABLE_ROW.fullmatch(line) for line in lines]
    is_table, inside = any(row and _RECORD.search(row["text"]) for row in rows), False
    for line, row in zip(lines, rows, strict=True):
        if is_table and line:
            line = row["text"].strip() if row else ""
            inside = row is not None and (inside or _RECORD.match(line) is not None)
        if line and (inside or not is_table):
            yield _Line(line, _RECORD.search(line))


def _parameters(section: list[_Line]) -> dict[str, str]:
    """The record after the opening, with its continuation lines."""
    parameters: dict[str, str] = {}
    for line in section[1:] if _OPENING in section[0].text else ():
        if line.record and parameters:
            break
        if match := _PARAMETER.fullmatch(line.message):
            parameters[match[1]] = match[2] or ""
    return parameters


def _read_section(section: list[_Line], log: TrainLog) -> None:
    iteration, epoch, elapsed = max(log.progress, default=0), None, 0
    log.failure = ""
    for line in section:
        log.lines.append(line.text)
        message = line.message
        if line.record:
            days, hours, minutes, seconds = (
                int(line.record[unit] or 0) for unit in ("days", "hours", "minutes", "seconds")
            )
            elapsed = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        if match := _PROGRESS.fullmatch(message):
            iteration = int(match[1])
            log.progress[iteration] = _progress(match)
        elif match := _EPOCH_END.fullmatch(message):
            epoch = int(match[1])
            log.evaluations[epoch] = Evaluation(epoch, iteration)
        elif scores := _scores(message):
            epoch = int(number) if math.isfinite(number := scores.get("epoch", math.nan)) else epoch
            if epoch is not None:
                named = ((_SCORE_KEY.fullmatch(key), value) for key, value in scores.items())
                evaluation = log.evaluations.setdefault(epoch, Evaluation(epoch, iteration))
                evaluation.scores |= {f"{key[2]}/{key[1]}": value for key, value in named if key}
        elif (line.record and line.record["level"] == "ERROR") or re.match(
            r"\w*(?:Error|Exception)\b", message
        ):
            log.failure = message
    log.seconds += elapsed


def _progress(match: re.Match[str]) -> dict[str, float]:
    values = {"tokens_per_s": float(match[2])}
    for name, value in _LOSS.findall(match[3]):
        objective = re.sub(r"^BT-", "back-", name.removeprefix("XE-"))
        values[f"train/{objective}/loss" if name.startswith("XE-") else f"train/{name.lower()}"] = float(
            value
        )
    if rate := _RATE.search(match[3]):
        values["lr"] = float(rate[1])
    return values


def _scores(message: str) -> dict[str, float]:
    if match := _SCORE.fullmatch(message):
        return {match[1]: float(match[2])}
    if message.startswith("__log__:"):
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # cut off; the lines above it remain
            return {key: float(value) for key, value in json.loads(message.removeprefix("__log__:")).items()}
    return {}


def _start_time(first: _Line) -> float:
    """In this machine's time zone, since the log names none."""
    assert first.record is not None
    try:
        return datetime.datetime.strptime(first.record["time"], "%m/%d/%y %H:%M:%S").timestamp()
    except ValueError:
        return 0.0
