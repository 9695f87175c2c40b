"""`ls`."""

import time
from collections import Counter
from typing import Any

import click

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.units import format_duration
from runyard.cli.output import cell, format_table, json_option, print_csv, print_json, visible
from runyard.cli.selection import Selection, selects_runs
from runyard.spec.values import flatten
from runyard.store.home import Home
from runyard.store.query.describe import describe_run, remark, timestamp, varying_settings
from runyard.store.query.reported import overruled, plain_key
from runyard.store.query.results import has_diverged, headline_metrics, metric_names, verdict
from runyard.store.query.select import check_key, sort_by, value_of
from runyard.store.status import Summary, summarize_all

_MOST_SETTINGS, _MOST_METRICS, _LONGEST_CELL = 4, 3, 40


@click.command()
@selects_runs
@click.option("--sort", metavar="KEY", help="Order by a metric or a setting, lowest first.")
@click.option("--reverse", "-r", is_flag=True, help="Put the highest or the newest first.")
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(min=1),
    metavar="N",
    help="Show only the newest N runs, or the first N if sorted or reversed.",
)
@click.option(
    "--column",
    "-c",
    "columns",
    multiple=True,
    metavar="KEY",
    help="Show this setting or metric. May be repeated.",
)
@click.option("--watch", "-w", is_flag=True, help="Keep the table up to date until these runs have ended.")
@click.option("--sweeps", is_flag=True, help="List the sweeps of these runs, one line each.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with every setting and metric.")
@json_option
def ls(
    selection: Selection,
    sort: str | None,
    reverse: bool,
    limit: int | None,
    columns: tuple[str, ...],
    watch: bool,
    sweeps: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """List runs, with the settings that differ among them and their metrics."""

    def arranged(summaries: list[Summary], *, checked: bool = True) -> list[Summary]:
        results = selection.among(summaries, [*filter(None, [sort]), *columns], checked=checked)
        summaries = results.summaries
        if checked and results.best is not None:
            notice(f"Showing {visible(results.taken)}.")
        for key in (*columns, *filter(None, [sort])) if checked else ():
            check_key(key, summaries)
        if sort or reverse:
            return sort_by(summaries, sort or "id", reverse)[:limit]
        return summaries[-limit:] if limit else summaries

    if watch:
        from runyard.cli.watch import watch_runs

        if sweeps or as_csv or as_json:
            raise UserError("--watch shows the table, so it cannot be used with --sweeps, --csv or --json.")
        watch_runs(
            selection,
            lambda found: arranged(found, checked=False),
            lambda found: _table(found, columns, sort),
        )
    summaries = arranged(summarize_all(selection.runs()))
    if sweeps:
        _list_sweeps(summaries, as_json)
    elif as_json:
        print_json([describe_run(summary) for summary in summaries])
    elif as_csv:
        _print_everything(summaries)
    elif summaries:
        print(_table(summaries, columns, sort))
    else:
        home = Home.find()
        notice("No run matches." if home.runs() else f"There are no runs in {home.path} yet.")


def _table(summaries: list[Summary], keys: tuple[str, ...], sort: str | None) -> str:
    now = time.time()
    columns: dict[str, list[Any]] = {
        "id": [str(summary.run.id) for summary in summaries],
        "name": [summary.record.job.name for summary in summaries],
        "status": [summary.state.status for summary in summaries],
        "why": ["diverged" if has_diverged(one) else remark(one.state) for one in summaries],
        "sweep": [summary.record.trial and f"s{summary.record.trial.sweep}" for summary in summaries],
        "age": [_age(now - summary.record.created) for summary in summaries],
        "time": [
            format_duration(summary.state.seconds) if summary.state.seconds else None for summary in summaries
        ],
        "step": [summary.metrics.get("step") for summary in summaries],
    }
    if not keys:
        settings = list(varying_settings(summaries).items())[:_MOST_SETTINGS]
        columns |= {f"config.{key}" if key in columns else key: values for key, values in settings}
        columns |= {
            name: [_metric(summary, name) for summary in summaries]
            for name in headline_metrics(summaries, _MOST_METRICS)
        }
    for key in [
        key for key in (*keys, sort) if key and key not in columns and key not in ("created", "seconds")
    ]:
        values = ((summary, value_of(summary, key)) for summary in summaries)
        columns[key] = [_metric(summary, key) if value is None else value for summary, value in values]
    columns["tags"] = [",".join(summary.tags) or None for summary in summaries]
    shown = {key: values for key, values in columns.items() if any(value is not None for value in values)}
    cells = [list(map(cell, values)) for values in shown.values()]
    for key, texts in zip(shown, cells, strict=True):
        if key != "name" and max(map(len, texts)) > _LONGEST_CELL:
            texts[:] = map(_clipped, texts)
    return format_table(list(shown), list(zip(*cells, strict=True)))


def _metric(summary: Summary, name: str) -> Any:
    value = summary.metrics.get(name)
    return "nan" if value is None and name in summary.metrics else value


def _print_everything(summaries: list[Summary]) -> None:
    fields = ["id", "name", "status", "exit_code", "parent", "sweep", "created", "seconds"]
    runs = [describe_run(summary) for summary in summaries]
    configs = [flatten(summary.record.job.config) | overruled(summary) for summary in summaries]
    settings = list(dict.fromkeys(key for config in configs for key in config))
    typed = set(map(plain_key, settings))
    untyped = list(
        dict.fromkeys(key for run in runs for key in run["reported"] if plain_key(key) not in typed)
    )
    metrics = ["step", *metric_names(summaries)]
    header = [*fields, "tags", "notes"]
    header += [f"config.{key}" if key in header else key for key in settings]
    header += [f"metrics.{name}" if name in header else name for name in metrics]
    header += [f"reported.{key}" if key in header else key for key in untyped]
    rows = []
    for summary, described, config in zip(summaries, runs, configs, strict=True):
        reported = {plain_key(key): value for key, value in described["reported"].items()}
        labels = [",".join(summary.tags), "\n".join(summary.notes)]
        rows.append(
            [
                *map(described.get, fields),
                *labels,
                *(config.get(key, reported.get(plain_key(key))) for key in settings),
                *(_metric(summary, name) for name in metrics),
                *map(described["reported"].get, untyped),
            ]
        )
    print_csv(header, rows)


def _list_sweeps(summaries: list[Summary], as_json: bool) -> None:
    home, chosen = Home.find(), {summary.run.id: summary for summary in summaries}
    described: list[dict[str, Any]] = []
    for sweep in home.sweeps():
        rules = sweep.record()
        trials = [chosen[number] for number in rules.runs if number in chosen]
        if statuses := Counter(verdict(trial, filter(None, [rules.metric])) for trial in trials):
            facts = {
                "name": rules.name,
                "method": rules.method,
                "created": timestamp(rules.created),
                "runs": rules.runs,
            }
            described.append({"id": sweep.label, **facts, "statuses": dict(statuses)})
    if as_json:
        print_json(described)
        return
    rows = [
        [
            item["id"],
            visible(item["name"]),
            item["method"],
            str(len(item["runs"])),
            ", ".join(f"{n} {status}" for status, n in item["statuses"].items()),
        ]
        for item in described
    ]
    print(format_table(["id", "name", "method", "trials", "status"], rows))


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else f"...{text[3 - _LONGEST_CELL :]}"


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"
