"""One HTML file that holds its data and the page's own scripts, and asks no server for anything."""

import base64
import contextlib
import hashlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import msgspec

from runyard.base.version import VERSION
from runyard.spec.goals import Goal
from runyard.store.privacy import secret_check
from runyard.store.query.describe import timestamp
from runyard.store.query.results import metric_names
from runyard.store.query.table import Layout, build_table
from runyard.store.records import DamagedRecord
from runyard.store.run import Run
from runyard.store.samples import Sample, samples
from runyard.store.sweeps import Sweep
from runyard.ui import assets
from runyard.ui.chart import Options
from runyard.ui.curves import check_metrics
from runyard.ui.reader import Reader
from runyard.ui.run_table import Query, run_table
from runyard.ui.run_view import run_view
from runyard.ui.sample_view import newest, sample_text
from runyard.ui.sweep_view import sweep_view
from runyard.ui.table_view import table_view

MOST_DETAILED = 50


def report(
    reader: Reader,
    runs: Sequence[Run],
    sweeps: Sequence[Sweep],
    options: Options,
    *,
    log: bool,
    title: str,
    at: str | None = None,
    goals: Mapping[str, Goal] | None = None,
) -> str:
    followed, summaries = reader.look(runs), reader.summaries(runs)
    drawn = reader.curves(runs, options)
    check_metrics(options.metrics, drawn)
    rankings = []
    for sweep in sweeps:
        trials = [summaries[number] for number in sweep.record().runs if number in summaries]
        known = metric_names(trials)
        metric = next((name for name in options.metrics if name in known), None)
        rankings.append(sweep_view(sweep, trials, metric, None, at, goals))
    ranked = [number for view in rankings for group in view["groups"] for number in group["runs"]]
    only = sweeps[0] if len(sweeps) == 1 and set(ranked) == set(summaries) else None  # whose `at` then holds
    query = Query(
        words=f"s{only.number}" if only and len(followed) == len(summaries) else "",
        descending=False,
        page_size=len(runs),
        metrics=options.metrics,
        at=at,
        goals=goals,
    )
    results = None
    if len(summaries) > 1 and (set(summaries) - set(ranked) or len(options.metrics) > 1):
        taken = reader.results(runs, at, metrics=options.metrics, goals=goals, sweep=only)
        known = metric_names(taken.summaries)
        layout = Layout(metrics=[name for name in options.metrics if name in known])
        results = table_view(build_table(taken, layout))
    # Runs that were named by themselves get their details first, and then each sweep's best.
    wanted = [*sorted(set(summaries) - set(ranked)), *dict.fromkeys(ranked)]
    views = {number: view for number in sorted(wanted[:MOST_DETAILED]) if (view := _run(reader, number))}
    data = {
        "title": title,
        "made": timestamp(time.time()),
        "version": VERSION,
        "log": log,
        "sweeps": rankings,
        "results": results,
        "curves": drawn,
        "table": run_table(reader.home, followed, query),
        "runs": list(views.values()),
    }
    _refuse_secrets(runs, sweeps, views)
    return _document(title, data)


def _refuse_secrets(runs: Sequence[Run], sweeps: Sequence[Sweep], views: dict[int, dict[str, Any]]) -> None:
    """In the files whose text the report shows."""
    check = secret_check(list(runs))
    paths = [path for sweep in sweeps for path in sweep.path.glob("sweep-*.json")]
    for run in runs:
        paths += [run.path / "run.json", run.path / "labels.json", *run.path.glob("attempt-*/outcome.json")]
        paths += run.path.glob("attempt-*/reported.json")
        if run.id in views:
            paths += [sample.path for sample in _newest_samples(run) if not sample.is_picture]
            check.text(msgspec.json.encode(views[run.id]["why"]).decode(), f"{run.path}/log.txt")
    for path in paths:
        with contextlib.suppress(OSError):  # what cannot be read is not in the report
            check.file(path)
    check.refuse_any("no report was written")


def _newest_samples(run: Run) -> list[Sample]:
    return newest(samples(run), math.inf)


def _run(reader: Reader, number: int) -> dict[str, Any] | None:
    try:
        summary = reader.summary(number)
        with reader.series(summary.run) as series:
            view = run_view(summary, series, {})
        shown = list(map(_sample, _newest_samples(summary.run)))
        return {**view, "lineage": [], "samples": shown, "why": reader.diagnosis(number)}
    except (DamagedRecord, OSError):  # the curves' notes name it
        return None


def _sample(sample: Sample) -> dict[str, Any]:
    facts = {"step": sample.step, "name": sample.name}
    if sample.is_picture:
        return {**facts, "picture": _data_address("image/png", sample.path.read_bytes())}
    return {**facts, **sample_text(sample)}


def _document(title: str, data: dict[str, Any]) -> str:
    script = assets.script("report.js")
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(assets.TEMPLATES), autoescape=True)
    return templates.get_template("report.html").render(
        title=title,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        styles=assets.styles(),
        data=msgspec.json.encode(data)
        .decode()
        .replace("<", "\\u003c"),  # so that no text can end the element
    )


def _data_address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
