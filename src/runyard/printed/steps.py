"""Gives each report its step, from whatever counters the program prints."""

import math

from runyard.printed.names import MOST_NAMES, STEPS, role_of
from runyard.printed.report import Report

_MOST_REPEATS = 9


class Steps:
    def __init__(self, first: int) -> None:
        self.current = first
        self.epoch: float | None = None  # the last that was said, on any line
        self._seen: dict[str, float] = {}  # at the current step
        self._given: int | None = None  # the last counter, as printed
        self._given_epoch: float | None = None
        self._total: int | None = None
        self._offset = 0
        self._stride = 0
        self._numbered_epoch: float | None = None
        self._placed_epoch: float | None = None
        self._spans: dict[str, tuple[int, int]] = {}  # each name's first and last counter, since it began
        self._has_two_counters = False  # as when an inner loop prints its own
        self.counts_batches = False  # the last counter did
        self.is_new_stage = False  # a line such as `Stage 2` has come since the last counter
        self.repeated: str | None = None  # the first name that had two values at one step

    def is_partial(self, report: Report) -> bool:
        """Whether it counts the batches of an evaluation, which are no steps of training."""
        if report.step is None or not report.is_evaluation:
            return False
        if self.is_new_stage and not report.in_epoch and self._spans_of(report):
            return False
        has_other_total = None not in (report.total, self._total) and report.total != self._total
        is_behind = (
            self._given is not None and report.step < self._given and report.step_rank >= STEPS.index("step")
        )
        is_same_epoch = self.epoch == self._given_epoch and report.epoch in (None, self.epoch)
        return report.in_epoch or has_other_total or (is_behind and is_same_epoch)

    def has(self, report: Report) -> bool:
        """Whether one of its results is on record since the last printed counter."""
        is_counted = self._given is not None or self.epoch is not None
        return is_counted and self.epoch == self._placed_epoch and self._repeats(report, exactly=False)

    def is_counted(self, name: str) -> bool:
        """Whether it came with the last counter, which is still the current step."""
        is_current = self._given is not None and self._given + self._offset == self.current
        return is_current and name in self._spans and self._spans[name][1] == self._given

    def give_way(self, name: str) -> None:
        """The next value of that name replaces the one that came with the last counter."""
        del self._spans[name]
        self._seen.pop(name, None)

    def place(self, report: Report) -> int:
        step = self._uncounted(report) if report.step is None else self._counted(report, report.step)
        if step != self.current:
            self.current, self._seen = step, {}
        if not report.is_redrawn:
            self._keep_apart(report)
        self._seen.update(report.values)
        self._placed_epoch = self.epoch
        return step

    def _keep_apart(self, report: Report) -> None:
        """Another value of a name at this step may be of other data or another model, so it is `NAME#2`."""
        for name in [name for name in report.values if name in self._seen]:
            value = report.values[name]
            # A NaN takes the name itself, so that the run shows as diverged.
            if role_of(name) != "epoch" and math.isfinite(value) and not _agree(value, self._seen[name]):
                del report.values[name]
                self.repeated = self.repeated or name
                others = (f"{name}#{count}" for count in range(2, _MOST_REPEATS + 1))
                if free := next((one for one in others if _agree(value, self._seen.get(one, value))), None):
                    report.values[free] = value

    def _counted(self, report: Report, given: int) -> int:
        if self._given is not None:
            if report.rounded_to > 1 and abs(self._given + self._stride - given) <= report.rounded_to / 2:
                given = self._given + self._stride
            if self._begins_again(report, given, self._given):
                self._run_on(report, given, self._given)
            elif given > self._given:
                self._stride = given - self._given
            elif given < self._given and all(last <= given for _, last in self._spans_of(report)):
                self._has_two_counters = True
        self._given, self._given_epoch, self._total = given, self.epoch, report.total
        self.counts_batches, self.is_new_stage = report.in_epoch, False
        for name in report.values:
            if (span := self._spans.get(name)) or len(self._spans) < MOST_NAMES:
                self._spans[name] = (span[0] if span else given), given
        return given + self._offset

    def _begins_again(self, report: Report, given: int, before: int) -> bool:
        """A counter that goes back only part of the way redoes those steps, as from a checkpoint."""
        is_new_epoch = self.epoch is not None and self._given_epoch not in (None, self.epoch)
        if given >= before:
            if given == before and is_new_epoch:
                return self._repeats(report, exactly=False)
            is_only_line = given == before and self.is_new_stage and (given, given) in self._spans_of(report)
            return is_only_line and not self._stride
        if is_new_epoch or report.in_epoch or self.is_new_stage:
            return True
        spans = () if self._has_two_counters else self._spans_of(report)
        return any(given <= first and given < last and 2 * last >= before for first, last in spans)

    def _run_on(self, report: Report, given: int, before: int) -> None:
        if self._total is not None and self._total >= before:
            is_taken = given == 0 and before == self._total and self._repeats(report, exactly=False)
            self._offset += self._total + is_taken
        else:
            self._offset = max(self._offset + before, self.current + 1 - given)
        self._spans, self._has_two_counters = {}, False

    def _spans_of(self, report: Report) -> list[tuple[int, int]]:
        names = (name for name in report.values if role_of(name) in ("result", "unknown"))
        return [self._spans[name] for name in names if name in self._spans]

    def _uncounted(self, report: Report) -> int:
        epoch = self.epoch
        is_new_epoch = epoch != self._numbered_epoch
        self._numbered_epoch = epoch
        is_free = self._given is None and is_new_epoch
        if isinstance(epoch, int) and is_free and (epoch > self.current or not self._seen):
            return epoch
        # Within an epoch, a value that is printed again is the same measurement.
        return self.current + self._repeats(report, exactly=report.epoch is not None and not is_new_epoch)

    def _repeats(self, report: Report, *, exactly: bool) -> bool:
        roles = {name: role_of(name) for name in report.values if role_of(name) != "epoch"}
        names = [name for name, role in roles.items() if role == "result"] or list(roles)
        again = [name for name in names if name in self._seen]
        return any(self._seen[name] != report.values[name] for name in again) if exactly else bool(again)


def _agree(first: float, second: float) -> bool:
    """Whether they may be one number, printed with more or fewer digits."""
    short, long = sorted((first, second), key=lambda value: len(repr(value)))
    fewest = 1 if abs(short) >= 10 else 2
    return repr(short) == repr(long) or any(round(long, digits) == short for digits in range(fewest, 9))
