"""Gives each report its step, from whatever counters the program prints."""

from runyard.printed.names import STEPS, role_of
from runyard.printed.report import Report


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

    def is_partial(self, report: Report) -> bool:
        """Whether it counts the batches of an evaluation, which are no steps of training."""
        if report.step is None or not report.is_evaluation:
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

    def place(self, report: Report) -> int:
        step = self._uncounted(report) if report.step is None else self._counted(report, report.step)
        if step != self.current:
            self.current, self._seen = step, {}
        self._seen.update(report.values)
        self._placed_epoch = self.epoch
        return step

    def _counted(self, report: Report, given: int) -> int:
        if self._given is not None:
            if report.rounded_to > 1 and abs(self._given + self._stride - given) <= report.rounded_to / 2:
                given = self._given + self._stride
            is_new_epoch = self.epoch is not None and self._given_epoch not in (None, self.epoch)
            is_repeated = given == self._given and is_new_epoch and self._repeats(report, exactly=False)
            if is_repeated or (given < self._given and (is_new_epoch or report.in_epoch)):
                if self._total is not None and self._total >= self._given:
                    self._offset += self._total
                else:
                    self._offset = max(self._offset + self._given, self.current + 1 - given)
            elif given > self._given:
                self._stride = given - self._given
        self._given, self._given_epoch, self._total = given, self.epoch, report.total
        return given + self._offset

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
