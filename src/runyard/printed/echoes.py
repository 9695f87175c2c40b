"""Tells results from the settings that a program echoes, mostly before it starts to train."""

import re
from collections.abc import Iterable

from runyard.printed.names import is_plain_result, role_of, squeezed
from runyard.printed.report import Report

_ECHO = re.compile(r"(?:^|\W)[A-Za-z_][\w.-]*['\"]?\s*(?:[:=]|\.{3,})\s*\S*[^\s:]\s*$")
_LABEL = re.compile(
    r"\b(?:args|arguments|config|configuration|cfg|options|opts?|settings|hparams|(?:hyper-?)?param(?:eter)?s"
    r"|overriding)\s*[:=]\s*[^\s\d]",
    re.IGNORECASE,
)
_HEADING = re.compile(r"\b(?:E|St|It)|\d/\d")  # `Epoch: 1` and `epoch: 1/9`, but not `epoch: 100`
_LIST = 3  # so many settings are a list of them


class Echoes:
    def __init__(self, settings: Iterable[str]) -> None:
        self.has_begun = False  # the first result has come
        self._settings = {squeezed(name.rpartition(".")[2]) for name in settings}
        self._count = 0
        self._doubted = ""

    def note(self, line: str) -> bool:
        """Take a line that gave no result, and say whether it echoes a setting."""
        is_echo = not self.has_begun and len(line) < 400 and _ECHO.search(line) is not None
        self._count += is_echo
        return is_echo and not _HEADING.search(line)

    def is_measured(self, report: Report, line: str = "") -> bool:
        roles = {name: role for name in report.values if (role := role_of(name)) != "epoch"}
        if not roles or (not self.has_begun and _LABEL.search(line)):
            return False
        is_counted = report.epoch is not None or (report.step is not None and not report.in_epoch)
        results = [name for name, role in roles.items() if role == "result"]
        if self.has_begun and results:
            return True
        unknown = [name for name, role in roles.items() if role == "unknown"]
        settings = sum(role == "setting" for role in roles.values())
        settings += sum(squeezed(name) in self._settings for name in unknown)
        has_rate = "rate" in roles.values()
        if results:
            if (is_counted and settings < 2 * _LIST) or (report.is_explicit and not settings):
                return True
            return settings < _LIST and self._is_first_result(report, results)
        if report.is_explicit:
            if is_counted:
                return self.has_begun or not settings or len(roles) - has_rate > settings
            return not (settings or has_rate)
        has_fraction = any(type(report.values[name]) is float for name in unknown)
        if self.has_begun:
            return is_counted and (has_fraction or has_rate)
        return is_counted and has_fraction and not settings

    def _is_first_result(self, report: Report, names: list[str]) -> bool:
        """Among settings, `aux_loss: 0.4` may be a weight. It counts once it comes again."""
        fractions = [name for name in names if type(report.values[name]) is float]
        if any(map(is_plain_result, fractions)) or names == ["loss"] or report.step is not None:
            return True
        is_repeated, self._doubted = self._doubted == names[0], names[0]
        return is_repeated or (bool(fractions) and self._count < _LIST)
