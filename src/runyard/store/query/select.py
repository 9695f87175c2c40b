"""Filtering and sorting runs by their fields, settings and metrics."""

import operator
import re
from collections.abc import Callable
from typing import Any

from runyard.base.errors import UserError, did_you_mean
from runyard.spec.values import as_text, has_key, lookup, parse_scalar, plain
from runyard.store.query.describe import all_settings_of
from runyard.store.query.reported import overruled
from runyard.store.query.results import last_metrics
from runyard.store.status import Summary

_CONDITION = re.compile(r"(.+?)\s*(<=|>=|!=|==|=|<|>)\s*(.*)", re.DOTALL)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FIELDS: dict[str, Callable[[Summary], Any]] = {
    "id": lambda summary: summary.run.id,
    "name": lambda summary: summary.record.job.name,
    "status": lambda summary: summary.state.status,
    "recipe": lambda summary: summary.record.job.recipe,
    "created": lambda summary: summary.record.created,
    "seconds": lambda summary: summary.state.seconds,
    "exit_code": lambda summary: summary.state.exit_code,
    "parent": lambda summary: summary.record.parent and summary.record.parent.id,
}


def value_of(summary: Summary, key: str) -> Any:
    """A field of the run, else a setting, else a metric; `config.` or `metrics.` in front chooses."""
    config = summary.record.job.config
    if key in _FIELDS:
        return _FIELDS[key](summary)
    if has_key(config, setting := key.removeprefix("config.")):
        return overruled(summary).get(setting, lookup(config, setting))
    if setting.startswith("env."):
        return summary.record.job.env.get(setting.removeprefix("env."))
    if key in summary.metrics or key.startswith("metrics."):
        return summary.metrics.get(key.removeprefix("metrics."))
    return all_settings_of(summary).get(setting)


def check_key(key: str, summaries: list[Summary]) -> None:
    if summaries and key not in _FIELDS and all(value_of(summary, key) is None for summary in summaries):
        known = {
            name for summary in summaries for name in (*all_settings_of(summary), *last_metrics(summary))
        }
        if not known & {key, key.removeprefix("config."), key.removeprefix("metrics.")}:
            raise UserError(
                f"no run has a setting or metric '{key}'. {did_you_mean(key, {*known, *_FIELDS})}"
            )


def sort_by(summaries: list[Summary], key: str, reverse: bool) -> list[Summary]:
    """Lowest first unless reversed. Runs that lack the key come last either way."""
    pairs = [(value_of(summary, key), summary) for summary in summaries]
    having = sorted(
        (pair for pair in pairs if pair[0] is not None), key=lambda pair: sort_key(pair[0]), reverse=reverse
    )
    return [summary for _, summary in having] + [summary for value, summary in pairs if value is None]


def sort_key(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (float("inf"), as_text(value))


def is_written_as(value: Any, text: str) -> bool:
    return value == plain(parse_scalar(text)) or as_text(value) == text


def condition_test(condition: str, summaries: list[Summary]) -> Callable[[Summary], bool]:
    if not (match := _CONDITION.fullmatch(condition)):
        raise UserError(f"'{condition}' is not a condition such as optim.lr=3e-4 or 'valid/loss<2'.")
    key, sign, text = match.groups()
    check_key(key, summaries)
    wanted = plain(parse_scalar(text))
    if sign not in _ORDERINGS:
        return lambda summary: is_written_as(value_of(summary, key), text) == (sign != "!=")
    if not isinstance(wanted, int | float):
        raise UserError(f"'{condition}' compares with {text!r}, which is not a number.")
    return lambda summary: (
        isinstance(value := value_of(summary, key), int | float) and _ORDERINGS[sign](value, wanted)
    )
