"""Groups runs that differ only in their seeds."""

import functools
import hashlib
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runyard.spec.values import as_text, flatten, has_key, lookup
from runyard.store.environments import libraries_label
from runyard.store.evaluations import evaluations
from runyard.store.query.describe import all_settings_of, settings_of
from runyard.store.query.diff import data_of, needs_of
from runyard.store.query.reported import overruled
from runyard.store.query.results import broken_losses, has_diverged, last_metrics, verdict
from runyard.store.status import Summary

_SEED = re.compile(
    r"(?!(?:.*\.)?(?:n|num)[_-]?seeds)"  # a count of seeds is a setting
    r"(?:(?:.*[._-])?(?:seeds?|seed[_-](?:everything|value|id)|random[_-]state)|.*[a-z]Seed)",
    re.IGNORECASE,
)
_AS_TYPED = " (typed)"
_EXPERIMENT = re.compile(r"(?:.*\.)?(?:exp|experiment)[_-](?:name|id)", re.IGNORECASE)
# Where a run writes or what it is called, and how it is looked after.
_INCIDENTAL = re.compile(
    r"(?:.*\.)?(?:(?:out|outputs?|save|log|logs|logging|work|run|results?|exp|experiment|default_root)"
    r"[_-]?(?:dir|path|folder|file)|out|output|(?:run|exp|experiment|job|wandb)[_-](?:name|id)|master_port)"
    r"|retries|hang_timeout|resources\.(?:time|memory|cpus)",
    re.IGNORECASE,
)


class Statistic(NamedTuple):
    mean: float
    deviation: float | None  # of the sample; None for a single value
    runs: int


@dataclass(frozen=True)
class RunGroup:
    settings: dict[str, Any]
    runs: list[Summary]

    def having(self, *statuses: str) -> list[Summary]:
        return [run for run in self.runs if run.state.status in statuses]

    def failed(self) -> list[Summary]:
        return [run for run in self.having("failed", "lost") if not has_diverged(run)]

    def diverged(self, metrics: Sequence[str] = ()) -> list[Summary]:
        return [run for run in self.runs if has_diverged(run, metrics)]

    def unstable(self, metrics: Sequence[str] = ()) -> list[Summary]:
        """Those that diverged, and those that failed with such a loss, as many scripts then do."""
        return [*self.diverged(metrics), *(run for run in self.failed() if broken_losses(last_metrics(run)))]

    def verdicts(self, *metrics: str | None) -> Counter[str]:
        """How many of its runs have each status, with `diverged` as one."""
        return Counter(verdict(run, filter(None, metrics)) for run in self.runs)

    def counted(self, metric: str, statuses: Sequence[str] = ("done",)) -> list[Summary]:
        """Only finished runs count, since a failed one's last value is not a result."""
        return [run for run in self.having(*statuses) if run.metrics.get(metric) is not None]

    def statistic(self, metric: str, statuses: Sequence[str] = ("done",)) -> Statistic | None:
        """A seed that was run again is no further sample, so its runs count as their mean."""
        samples: dict[int, list[float]] = {}
        for run in self.counted(metric, statuses):
            samples.setdefault(self._originals[run.run.id], []).append(run.metrics[metric] or 0)
        if not (values := list(map(statistics.fmean, samples.values()))):
            return None
        return Statistic(
            statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, len(values)
        )

    @functools.cached_property
    def _originals(self) -> dict[int, int]:
        """For each run, the first with its settings and seed. Without several seeds, each is a sample."""
        ids = [run.run.id for run in self.runs]
        if len(ids) < 3 or not 1 < len(set(map(seed_of, self.runs))) < len(ids):
            return dict(zip(ids, ids, strict=True))
        first: dict[str, int] = {}
        return {run.run.id: first.setdefault(as_text(settings_of(run)), run.run.id) for run in self.runs}

    def result(self, metric: str | None) -> Statistic | None:
        """What a sweep ranks by: the finished runs' value, else that of the runs that it stopped early."""
        return self.statistic(metric or "") or self.statistic(metric or "", ["stopped"])


@functools.cache
def is_seed(key: str) -> bool:
    return _SEED.fullmatch(key) is not None


def seed_of(summary: Summary) -> str:
    """Its seeds as text, which is empty if it has none."""
    seeds = {key: value for key, value in settings_of(summary).items() if is_seed(key) and value is not None}
    return "/".join(as_text(seeds[key]) for key in sorted(seeds))


def telling_keys(summaries: Sequence[Summary], keys: Sequence[str]) -> list[str]:
    """`keys` without the seeds, and without what only goes along with them, such as an output folder."""
    keys = [key for key in keys if not is_seed(key)]
    settings = [all_settings_of(summary) for summary in summaries]
    seeds = list(map(seed_of, summaries))

    def holds_the_seed(key: str) -> bool:
        """As `out/s1` and `out/s2` do."""
        return all(
            isinstance(own.get(key), str) and set(seed.split("/")) & set(_numbers_in(own[key]))
            for own, seed in zip(settings, seeds, strict=True)
        )

    def repeats(names: Sequence[str]) -> int:
        """How many finished runs a grouping by `names` would count as another's settings and seed."""
        done = [
            as_text([seed, *map(own.get, names)])
            for summary, own, seed in zip(summaries, settings, seeds, strict=True)
            if summary.state.status == "done"
        ]
        return len(done) - len(set(done))

    def is_the_same_but_for_seeds(key: str, others: Sequence[str]) -> bool:
        shapes: dict[str, list[str]] = {}
        for own, seed in zip(settings, seeds, strict=True):
            parts = [part for part in re.split(r"(\d+)", own[key]) if not part.isdecimal()]
            parts += sorted(Counter(_numbers_in(own[key])) - Counter(seed.split("/")[:1]))
            if shapes.setdefault(as_text(list(map(own.get, others))), parts) != parts:
                return False
        return True

    def names_experiments(key: str, others: Sequence[str]) -> bool:
        """As `base` and `ours` do, if several seeds share one of them and no other setting differs."""
        alike: dict[str, dict[str, set[str]]] = {}
        for own, seed in zip(settings, seeds, strict=True):
            names = alike.setdefault(as_text(list(map(own.get, others))), {})
            names.setdefault(as_text(own.get(key)), set()).add(seed)
        return any(len(names) > 1 and max(map(len, names.values())) > 1 for names in alike.values())

    suspects = [key for key in keys if _INCIDENTAL.fullmatch(key) or holds_the_seed(key)]
    plain = [key for key in keys if key not in suspects]
    for key in suspects:
        others = [other for other in keys if other != key]
        if _EXPERIMENT.fullmatch(key) and names_experiments(key, plain):
            continue
        is_idle = _INCIDENTAL.fullmatch(key) or is_the_same_but_for_seeds(key, plain)
        if is_idle and repeats(others) == repeats(keys):
            keys = others
    return keys


def _numbers_in(text: str) -> list[str]:
    return [digits.lstrip("0") or "0" for digits in re.findall(r"\d+", text)]


def group_runs(summaries: Sequence[Summary], keys: Sequence[str]) -> list[RunGroup]:
    groups: dict[str, RunGroup] = {}
    for summary in summaries:
        known = {
            "name": summary.record.job.name,
            "recipe": summary.record.job.recipe,
            **all_settings_of(summary),
        }
        if summary.record.trial is not None:  # a swept key need not be a leaf of the config
            known = {**(summary.record.trial.values or {}), **known}
        settings = {key: _setting(summary, known, key) for key in keys}
        groups.setdefault(as_text(settings), RunGroup(settings, [])).runs.append(summary)
    return list(groups.values())


def _setting(summary: Summary, known: dict[str, Any], key: str) -> Any:
    if key in _LABELS:
        return _LABELS[key](summary)
    if key.endswith(_AS_TYPED):
        return flatten(summary.record.job.config).get(key.removesuffix(_AS_TYPED))
    config, name = summary.record.job.config, key if key in known else key.removeprefix("config.")
    if name not in known and has_key(config, name):  # a whole section, such as `optim`
        return lookup(config, name)
    return known.get(name)


def with_origins(summaries: Sequence[Summary], keys: Sequence[str]) -> list[str]:
    """`keys`, and one for code, libraries, data or a typed value where runs with equal settings differ."""
    keys = list(dict.fromkeys([*keys, *_typed_keys(summaries, keys)]))
    groups = [group.having("done") for group in group_runs(summaries, keys)]
    mixes_code = any(len(set(map(_code_label, runs))) > 1 for runs in groups)
    origins = {
        "(code)": mixes_code,
        "(libraries)": any(map(mixes_libraries, groups)),
        "(data)": any(map(_mixes_data, groups)),
    }
    return [*keys, *(key for key, is_mixed in origins.items() if is_mixed)]


def mixes_libraries(runs: Sequence[Summary]) -> bool:
    """Earlier releases did not record them."""
    return len({run.state.outcome and run.state.outcome.libraries for run in runs} - {None}) > 1


def _libraries_label(summary: Summary) -> str | None:
    outcome = summary.state.outcome
    return (outcome.libraries if outcome else libraries_label(summary.run)) or None


def _typed_keys(summaries: Sequence[Summary], keys: Sequence[str]) -> list[str]:
    """Runs of one seed that were typed differently are no repeats, whatever their script reported."""
    names = dict.fromkeys(key for summary in summaries for key in overruled(summary) if not is_seed(key))
    twins: dict[tuple[int, str], list[Summary]] = {}
    for place, group in enumerate(group_runs(summaries, keys) if names else ()):
        for summary in group.runs:
            twins.setdefault((place, seed_of(summary)), []).append(summary)
    return [
        key
        for name in names
        if any(len(group_runs(runs, [name + _AS_TYPED])) > 1 for runs in twins.values())
        for key in (name, name + _AS_TYPED)
    ]


def _code_label(summary: Summary) -> str | None:
    code, trial = summary.record.code, summary.record.trial
    if code is None:
        return None
    if code.digest is None:
        return f"unknown, s{trial.sweep}" if trial else f"unknown, run {summary.run.id}"
    if any(attempt.edited_code_path.exists() for attempt in summary.run.attempts()):
        return f"edited during run {summary.run.id}"
    return code.digest[:8]


def _known_data(summary: Summary) -> dict[str, Any]:
    job = summary.record.job
    # 0.1.0 stored guesses about a command's data.
    data = data_of(summary) if job.recipe or job.inputs is not None else needs_of(summary)
    added = (one for one in (evaluations(summary.run) if job.recipe else ()) if one.adds_split)
    return data | {f"eval.{one.split}": one.data for one in itertools.islice(added, 1)}


def _mixes_data(runs: Sequence[Summary]) -> bool:
    seen: dict[str, str] = {}
    return any(
        seen.setdefault(key, value) != value for run in runs for key, value in _known_data(run).items()
    )


def _data_label(summary: Summary) -> str:
    return hashlib.sha256(ascii(sorted(_known_data(summary).items())).encode()).hexdigest()[:8]


_LABELS = {"(code)": _code_label, "(libraries)": _libraries_label, "(data)": _data_label}
