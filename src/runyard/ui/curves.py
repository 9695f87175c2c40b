"""What to draw for chosen runs: which metrics, which runs share a line, and what each line is called."""

from collections.abc import Mapping, Sequence

from runyard.base.errors import UserError, did_you_mean
from runyard.spec.values import as_text
from runyard.store.home import Home
from runyard.store.query.describe import settings_of, varying_keys, varying_settings
from runyard.store.query.reported import telling_settings
from runyard.store.query.results import by_interest
from runyard.store.query.seeds import group_runs, telling_keys, with_origins
from runyard.store.records import DamagedRecord
from runyard.store.run import Run
from runyard.store.status import LIVE, Summary, summarize
from runyard.ui.chart import Curves, Entry, Options
from runyard.ui.curve_data import Recorded
from runyard.ui.lines import LARGEST, Drawing
from runyard.ui.series import TOKENS, SeriesCache

_MOST_RUNS, _MOST_LABEL_KEYS, _MOST_NAMED = 200, 4, 2
_SLICES, _FEWEST_SLICES, _SLICES_A_CHART = 800, 150, 12_000


def curves(home: Home, runs: Sequence[Run], options: Options, cache: SeriesCache) -> Curves:
    notes, summaries = [], []
    if len(runs) > _MOST_RUNS:
        notes.append(f"Only the first {_MOST_RUNS} of {len(runs):,} runs are drawn.")
    found = {}
    for run in runs[:_MOST_RUNS]:
        try:
            series = cache.get(run)  # first, since it checks that the run's files are safe to read
            summaries.append(summarize(run, lambda _: {}))
            found[run.id] = series
        except (DamagedRecord, OSError) as error:
            notes.append(f"Run {run.id} is left out: {error}")
    known = by_interest(name for series in found.values() for name in series.names())
    telling = [name for name in known if name.rpartition("/")[2] != TOKENS]
    metrics = list(options.metrics) or telling[: options.most_charts]
    by_seed = _by_seed(summaries)
    groups = by_seed if options.seeds else [[summary] for summary in summaries]
    slices = max(_FEWEST_SLICES, min(_SLICES, _SLICES_A_CHART // max(len(groups), 1)))
    drawing = Drawing(home, cache, found, options, slices)
    charts = [drawing.chart(metric, groups) for metric in metrics if metric in known]
    notes += [f"No run has the metric '{name}'." for name in metrics if name not in known]
    if drawing.unplaced:
        numbers = ", ".join(map(str, sorted(drawing.unplaced)))
        lacks = "times with the metrics" if options.axis == "time" else f"metric '{TOKENS}'"
        notes.append(f"Runs that recorded no {lacks} are left out: {numbers}.")
    if drawing.is_capped:
        notes.append(f"Values beyond ±{LARGEST:g} are drawn at that limit.")
    return Curves(
        axis=options.axis,
        legend=legend(groups, drawing.counts),
        charts=charts,
        metrics=known,
        notes=notes,
        has_seeds=len(by_seed) < len(summaries),
        live=any(summary.state.status in LIVE for summary in summaries),
    )


def recorded_points(home: Home, found: Curves, options: Options, cache: SeriesCache) -> list[Recorded]:
    """What the lines were made from."""
    drawing = Drawing(home, cache, {}, options, _SLICES)
    return [
        drawing.recorded(chart.metric, line.entry, run)
        for chart in found.charts
        for line in chart.lines
        for run in home.existing(found.legend[line.entry].runs)
    ]


def check_metrics(asked: Sequence[str], found: Curves) -> None:
    for name in asked:
        if name not in found.metrics:
            raise UserError(f"no run has the metric '{name}'. {did_you_mean(name, found.metrics)}")


def _by_seed(summaries: Sequence[Summary]) -> list[list[Summary]]:
    groups: dict[str, list[Summary]] = {}
    keys = with_origins(summaries, telling_keys(summaries, list(varying_settings(summaries))))
    rows = {one.run.id: row.settings for row in group_runs(summaries, keys) for one in row.runs}  # a table's
    for summary in summaries:
        record, job = summary.record, summary.record.job
        settings = rows[summary.run.id]
        origin = record.parent and record.parent.step is not None and [record.parent.id, record.parent.step]
        identity = [job.recipe, job.command, record.code and record.code.digest, settings, origin or None]
        groups.setdefault(as_text(identity), []).append(summary)
    return list(groups.values())


def legend(groups: list[list[Summary]], counts: Mapping[int, Mapping[str, int]] | None = None) -> list[Entry]:
    """A run goes by its number and name. Settings tell apart the means, and the runs that share a name."""
    kinds = [group[0].record.job.name if len(group) == 1 else None for group in groups]
    everyone = [summary for group in groups for summary in group]
    reported = telling_settings(everyone)
    place = {summary.run.id: at for at, summary in enumerate(everyone)}
    settings = [
        {key: column[at] for key, column in reported.items() if column[at] is not None}
        | settings_of(everyone[at])
        for at in (place[group[0].run.id] for group in groups)
    ]
    keys = {
        kind: varying_keys(own for own, other in zip(settings, kinds, strict=True) if other == kind)
        for kind in set(kinds)
    }
    telling = telling_keys(everyone, keys.get(None, []))
    tiny = {key for own in settings for key, value in own.items() if _is_rate(value) and abs(value) < 1e-3}
    entries: list[Entry] = []
    for group, kind, own in zip(groups, kinds, settings, strict=True):
        shown = [key for key in keys[kind] if key in own and (len(group) == 1 or key in telling)]
        apart = " ".join(f"{key}={_short(own[key], key in tiny)}" for key in shown[:_MOST_LABEL_KEYS])
        name = group[0].record.job.name
        label = (
            f"{group[0].run.id} {name} {apart}"
            if len(group) == 1
            else f"{apart or name} ({_mean_of((counts or {}).get(len(entries), {}))})"
        )
        entries.append(Entry(label.rstrip(), [summary.run.id for summary in group]))
    return entries


def _mean_of(counts: Mapping[str, int]) -> str:
    """`counts` has the number of runs behind the line in each chart."""
    most = max(counts.values(), default=0)
    fewer = [f"{count} for {metric}" for metric, count in counts.items() if count < most]
    if len(fewer) > _MOST_NAMED:
        return f"mean of {min(counts.values())} to {most}"
    return ", ".join([f"mean of {most}", *fewer])


def _is_rate(setting: object) -> bool:
    return isinstance(setting, float) and 0 < abs(setting) < 1


def _short(setting: object, has_exponent: bool) -> str:
    """If one of a key's rates needs an exponent, all get one: 1e-4 and 1e-3."""
    if has_exponent and _is_rate(setting):
        digits, _, power = f"{setting:.3e}".partition("e")
        return f"{float(digits):g}e{int(power)}"
    return f"{setting:.4g}" if isinstance(setting, float) else as_text(setting)
