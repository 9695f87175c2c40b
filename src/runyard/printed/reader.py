"""Turns printed lines into rows of metrics. It leaves out whatever is in doubt.

A line counts if it has a counter, a usual name for a result, or nothing but `name=value`. Echoed settings,
printed models, warnings, tracebacks and lines about saving do not. Counters that begin again with each epoch
or stage are made to run on.
"""

import re
from collections.abc import Iterable

from runyard.printed.bars import KERAS, Bar, Redraws, bar_in
from runyard.printed.echoes import Echoes
from runyard.printed.lines import Ranks
from runyard.printed.names import BEST, MOST_NAMES, SPLITS, STEPS, in_split, role_of, split_in, uncapitalised
from runyard.printed.report import Report, report_in
from runyard.printed.steps import Steps
from runyard.printed.tables import Box, Columns
from runyard.store.metrics import Row

_HAS_NUMBER = re.compile(r"\d|nan|inf|NaN|Inf").search
# What follows `trainError:` where that names a metric.
_VALUE = r"[ :=]*(?:[\d.]+(?:[eE][-+]?\d+)?|nan)%?(?:\s*$|\s*[,|;(\t]| - | +[\w/ ]{1,30}[:=] ?\d)"
_COMPLAINT = re.compile(
    rf"Warning\b|\bwarning:|\bWARN(?:ING)?\b|(?:\bERROR\b|\wError:)(?!{_VALUE})|\wException:"
    r"|\b(?:Key|Value|Index|Assertion|Runtime|Type|OS)Error:"
    r"|\[[IWE]\d{3,4} \d\d:\d\d:\d\d|^[WE]\d{4} \d\d:|^runyard: |^wandb: |^\+ "
)
_MAY_COMPLAIN = re.compile(r"arning|WARN|ERROR|Error:|Exception:|[IWE]\d\d\d|runyard: |wandb: |\+ ").search
_WARNING = re.compile(r"(?:^|\s)\S{1,300}\.py:\d+: \w*Warning: ")
_SPLIT_HEADING = re.compile(
    r"(?:^|[-\]] |:)\W*(?:(?:running|start|starting|final) |(?:evaluating|testing) on (?:the )?)?(\w+)"
    r"(?: (?:set|data|dataset|results?|metrics|phase|error|scores))*\W*$",
    re.IGNORECASE,
)
_BEST_HEADING = re.compile(rf"(?:^|[-\]] |:)\W*{BEST}\b[\w ]*:\s*$", re.IGNORECASE)
_BEST_AFTER = re.compile(r"\d[%, ]{0,3}(?:(?:is|was) (?:the )?best\b|\(best\))")
_STAGE = re.compile(r"(?:stage|phase|fold|trial)[ :=#\[]{1,3}(?:\d{1,4}|i{1,3})\b(?!\.\d)")
# Advice in an error message, as in `consider passing CUDA_LAUNCH_BLOCKING=1`.
_ADVICE = re.compile(
    r"\b(?:[Ss]et|setting|[Ee]xport|passing|variable|with|[Tt]ry|[Uu]se) `?[A-Z\d]+_[A-Z\d_]+="
)


class Reader:
    def __init__(self, first_step: int = 1, settings: Iterable[str] = ()) -> None:
        """`settings` are the names in the job's config, which a program may echo."""
        self._echoes = Echoes(settings)
        self._steps, self._redraws = Steps(first_step), Redraws()
        self._columns, self._box = Columns(), Box()
        self._ranks, self._stages = Ranks(), dict[str, str]()
        self._rows: list[Row] = []
        self._in_traceback = False
        self._stepped: set[str] = set()  # results that come with a step
        self._unstepped: set[str] = set()  # names that came before any of those
        self._heading_split = ""
        self._under_heading: set[str] = set()
        self._heading_step: Report | None = None
        self._is_recalling = False  # under a heading such as `Best model:`
        self._held: Report | None = None  # an evaluation's values so far, or a line of Keras
        self._is_evaluating, self._evaluated = False, ""  # whether it is the former, and of which split
        self._keras: tuple[float | None, str] | None = None  # the epoch and length of its last full bar
        self._bar: Bar | None = None
        self._trainer_total: int | None = None
        self._before_bar: Report | None = None

    def read(self, lines: Iterable[str]) -> list[Row]:
        for _, line in self._ranks.of_rank_zero(lines):
            self._read(line)
        rows, self._rows = self._rows, []
        return rows

    @property
    def remarks(self) -> list[str]:
        if (name := self._steps.repeated) is None:
            return []
        return [f"the log gives {name} several values at one step, so the second is {name}#2, up to #9"]

    def finish(self) -> list[Row]:
        for _, line in self._ranks.finish():
            self._read(line)
        self._close_box()
        self._place_by_bar()
        self._release()
        return self.read(())

    def _read(self, line: str) -> None:
        if not (line := self._before_complaint(line)):
            return
        if (stage := _STAGE.search(line[:120].lower())) is not None:
            self._note_stage(stage[0])
        if line.lstrip()[0] in "|│" and self._box.take(line):
            self._columns.take_header(line)
            return
        self._close_box()
        for _ in range(100):  # bars may follow one another with nothing between
            if (bar := bar_in(line)) is None:
                break
            self._read_bar(bar)
            if not (line := bar.rest.strip()):
                return
        self._place_by_bar()
        if (row := self._columns.row_in(line)) is not None:
            self._take(row)
        elif not _HAS_NUMBER(line):
            self._read_words(line)
        elif (keras := KERAS.match(line)) is not None:
            self._read_keras(keras)
        else:
            self._read_numbers(line)

    def _before_complaint(self, line: str) -> str:
        """The source lines that a traceback or a warning quotes are indented."""
        if self._in_traceback and line.lstrip("|").startswith("  "):
            return ""
        self._in_traceback = "Traceback (most recent call last)" in line
        if not (_MAY_COMPLAIN(line) and _COMPLAINT.search(line)):
            return "" if self._in_traceback else line
        warning = _WARNING.search(line)
        self._in_traceback = warning is not None
        return line[: warning.start()].strip() if warning else ""  # it may land in an unfinished line

    def _note_stage(self, stage: str) -> None:
        kind = stage[:4]
        if self._stages.get(kind) != stage:
            self._stages[kind], self._steps.is_new_stage = stage, True

    def _read_words(self, line: str) -> None:
        if any(map(str.isalpha, line)):
            self._is_recalling = len(line) < 400 and _BEST_HEADING.search(line) is not None
        if len(line) > 400 or self._columns.take_header(line):
            return
        if (heading := _SPLIT_HEADING.search(line)) and (split := SPLITS.get(heading[1].lower())):
            self._heading_split, self._under_heading = "" if split == "train" else split, set()
        else:
            self._echoes.note(line)

    def _read_numbers(self, line: str) -> None:
        if "_" in line and _ADVICE.search(line):
            return
        report = report_in(line)
        if report.step is not None or report.epoch is not None:
            self._is_recalling = False
        elif self._recalls(report, line):
            return
        if line.endswith(",") and len(report.values) == 1:  # a field of a printed object
            report.is_explicit = False
        if not self._echoes.is_measured(report, line):
            if not report.values and report.step is None:
                self._columns.take_header(line)
            if not self._echoes.note(line):
                self._note_heading(report)
        elif report.is_mapping and report.step is None and "epoch" in report.values and self._bar is not None:
            self._before_bar = report
        else:
            self._take(report)

    def _recalls(self, report: Report, line: str) -> bool:
        """Whether it gives an earlier step's value again, which would pass for the newest."""
        is_best = self._is_recalling or ("best" in line and _BEST_AFTER.search(line) is not None)
        return is_best and self._heading_step is None and self._steps.has(report)

    def _note_heading(self, report: Report) -> None:
        """A line such as `Epoch 3/10` places those that follow."""
        if any(role_of(name) == "setting" for name in report.values):
            return
        if report.epoch is not None:
            if report.epoch != self._steps.epoch:
                self._release()
            self._steps.epoch, self._heading_split = report.epoch, ""
        if report.step is not None and not report.in_epoch and report.step_rank < STEPS.index("it"):
            self._heading_step, self._heading_split = report, ""
        elif report.step is not None:  # so the one before was a setting, such as `niter: 300`
            self._heading_step = None
        if report.split in ("valid", "test") and (report.epoch is not None or self._heading_step is report):
            self._heading_split, self._under_heading = report.split, set()

    def _read_bar(self, bar: Bar) -> None:
        self._is_recalling = False
        if self._before_bar is not None and self._trainer_total is None:
            self._trainer_total = bar.total
        if self._trainer_total in (None, bar.total):
            self._bar = bar
            self._place_by_bar()
        if not bar.label and not bar.postfix:
            return
        if (row := self._columns.row_in(bar.label)) is not None:
            self._hold(row)
            return
        report = report_in(f"{bar.label} | {bar.postfix}")
        report.is_explicit |= "=" in bar.postfix and self._echoes.has_begun
        report.values.pop("v_num", None)
        report.is_redrawn = True
        if self._echoes.is_measured(report) or (
            bar.postfix and self._echoes.is_measured(report_in(bar.postfix))
        ):
            if self._redraws.is_news(bar, report):
                self._take(report)
        elif not self._columns.take_header(bar.label) and report.epoch is not None:
            self._note_heading(Report(epoch=report.epoch))

    def _place_by_bar(self) -> None:
        """Hugging Face's Trainer prints no step, but its bar is drawn again just after its values."""
        if (report := self._before_bar) is not None and self._bar is not None:
            self._before_bar, bar = None, self._bar
            is_training = bar.done != bar.total or bar.total == self._trainer_total
            if is_training and bar.done > (self._steps.current if self._echoes.has_begun else 0):
                report.step = bar.done
            self._take(report)

    def _read_keras(self, match: re.Match[str]) -> None:
        """Only a full bar counts. One with no `Epoch` line of its own is `evaluate`, on unknown data."""
        report = report_in(match.string[match.end() :])
        if match[1] != match[2] or not report.values:
            self._release()
            return
        is_redrawn = self._held is not None and self._keras == (self._steps.epoch, match[2])
        if self._steps.epoch is None:
            self._take(report)
        elif is_redrawn or self._keras is None or self._keras[0] != self._steps.epoch:
            self._keras = (self._steps.epoch, match[2])
            self._hold(report)
            if any(name.startswith("val_") for name in report.values):
                self._release()

    def _close_box(self) -> None:
        if (report := self._box.close()) is not None and self._echoes.is_measured(report):
            self._take(report)

    def _hold(self, report: Report) -> None:
        """Keep it until a later report has replaced it, or something else follows."""
        if (
            self._held is not None
            and len(self._held.values) < MOST_NAMES
            and report.epoch in (None, self._held.epoch)
        ):
            self._held.values |= report.values
        else:
            self._release()
            self._held = report

    def _release(self) -> None:
        if (report := self._held) is not None:
            self._held, self._is_evaluating = None, False
            self._add_row(report)

    def _take(self, report: Report) -> None:
        if report.step is None and report.epoch is None:
            if (
                self._is_evaluating and self._stepped
            ):  # training would say its step, so the evaluation goes on
                report.use_means()
                report.put_in(self._evaluated)
                if report.is_evaluation:
                    self._hold(report)
                    return
            self._name_by_heading(report)
        else:
            self._heading_split = ""
        if report.step is None and self._heading_step is None:
            self._name_summary(report)
        if self._steps.is_partial(report):
            if not self._is_evaluating:
                self._release()
            report.step = None
            report.use_means()
            self._hold(report)
            self._is_evaluating, self._evaluated = True, report.split
            return
        if self._held is not None and self._is_evaluating:  # a summary replaces the last batch's values
            self._held.values = {
                name: value for name, value in self._held.values.items() if name not in report.values
            }
        self._release()
        self._add_row(report)

    def _name_by_heading(self, report: Report) -> None:
        """For a line without a counter."""
        if self._under_heading & report.values.keys() or len(self._under_heading) > MOST_NAMES:
            self._heading_split = ""
        if self._heading_split:
            self._under_heading |= report.values.keys()
            report.put_in(self._heading_split)
        elif self._heading_step is None and not report.is_explicit:
            # It is not what the steps' lines measure under that name, and may be an evaluation.
            apart = {name for name in report.values if name in self._stepped and not split_in(name)}
            report.values = {
                in_split(name, "summary" * (name in apart)): value for name, value in report.values.items()
            }

    def _name_summary(self, report: Report) -> None:
        """An epoch's mean belongs at its last step, where the last batch's value has that name already."""
        if not (type(report.epoch) is int or (report.epoch is None and self._steps.counts_batches)):
            return
        is_ahead = report.epoch is not None and report.epoch >= self._steps.current  # the steps are epochs
        values = {}
        for name, value in report.values.items():
            is_counted = self._steps.is_counted(name)
            is_stepped = name in self._stepped or (is_counted and role_of(name) == "unknown")
            if split_in(name) in ("valid", "test"):
                if is_counted and self._steps.counts_batches:
                    self._steps.give_way(name)
            elif is_stepped and not (is_ahead and name in self._unstepped):
                name = f"summary/{uncapitalised(name)}"
            values[name] = value
        report.values = values

    def _add_row(self, report: Report) -> None:
        heading, self._heading_step = self._heading_step, None
        if report.step is not None and len(self._stepped) < MOST_NAMES:
            self._stepped.update(name for name in report.values if role_of(name) == "result")
        if report.step is None and not self._stepped and len(self._unstepped) < MOST_NAMES:
            self._unstepped.update(report.values)
        if report.step is None and heading is not None:
            report.step, report.total = heading.step, heading.total
        if report.epoch is not None:
            self._steps.epoch = report.epoch
        if report.values:
            self._echoes.has_begun = True
            self._rows.append({"step": self._steps.place(report), **report.values})
