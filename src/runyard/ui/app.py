"""The page's addresses. Each view's address gives the same shell, whose script asks `/api` for the data."""

import io
import math
import os
import re
import threading
import typing

from flask import Blueprint, Flask, Response, render_template, request, send_file
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException
from werkzeug.utils import secure_filename

from runyard.base.errors import RunyardError, UserError
from runyard.store.query.results import read_goals
from runyard.store.query.table import Layout, build_table
from runyard.store.query.table_text import Format, table_text
from runyard.store.query.text import visible
from runyard.ui import assets, run_api
from runyard.ui.answers import answer, as_json, asked_number, asked_runs, reader
from runyard.ui.chart import MOST_SMOOTHING, Options
from runyard.ui.containment import check_whole_path
from runyard.ui.figure import Look, legend_labels
from runyard.ui.guard import protect
from runyard.ui.reader import NotThere, Reader
from runyard.ui.references import as_references
from runyard.ui.run_table import Query, run_table
from runyard.ui.run_view import diff_view
from runyard.ui.sample_view import MOST_COMPARED, samples_view
from runyard.ui.series import Axis
from runyard.ui.sweep_view import sweep_list, sweep_view
from runyard.ui.table_view import table_view

_VIEWS = (
    "/",
    "/<any(curves, diff, samples, sweeps, table):name>",
    "/sweeps/<int:number>",
    "/runs/<int:number>",
    "/runs/<int:number>/<any(settings, log, samples, files):tab>",
)
_TABLE_FORMATS: dict[str, Format] = {"csv": "csv", "md": "markdown", "tex": "latex"}
_drawing = threading.Lock()  # Matplotlib's settings are global

api = Blueprint("api", __name__, url_prefix="/api")


def create_app(home_reader: Reader, token: str) -> Flask:
    app = Flask(__name__, static_folder=assets.STATIC, template_folder=assets.TEMPLATES)
    app.extensions["reader"] = home_reader
    protect(app, token)
    for view in _VIEWS:
        app.add_url_rule(view, view_func=_shell)
    script = assets.script("main.js").encode()
    app.add_url_rule("/page.js", "script", lambda: answer(script, "text/javascript"))
    app.register_blueprint(api)
    app.register_blueprint(run_api.api)
    for kind in (RunyardError, OSError, HTTPException):
        app.register_error_handler(kind, _failure)
    return app


@api.get("/runs")
def runs() -> Response:
    given = request.args
    query = Query(
        words=given.get("q", ""),
        status=given.get("status", ""),
        sort=given.get("sort", "id"),
        descending=given.get("order", "asc" if "sort" in given else "desc") == "desc",
        columns=list(filter(None, given.getlist("column"))) if "column" in given else None,
        at=given.get("at"),
        page=given.get("page", 1, int),
    )
    return as_json(run_table(reader().home, reader().look(), query))


@api.get("/table")
@api.get("/table.<any(csv, md, tex):suffix>")
def table(suffix: str | None = None) -> Response:
    given, (chosen, notes) = request.args, asked_runs()
    layout = Layout(
        metrics=given.getlist("metric"),
        pivot=given.get("pivot") or None,
        versus=given.get("versus") or None,
        intervals="ci" in given,
    )
    sweep = reader().home.sweep(given["runs"].strip())
    goals = read_goals(given.getlist("goal"))
    results = reader().results(chosen, given.get("at"), metrics=layout.metrics, goals=goals, sweep=sweep)
    built = build_table(results, layout)
    if suffix:
        return _download(table_text(built, _TABLE_FORMATS[suffix]).encode(), f"table.{suffix}")
    view = table_view(built)
    if damaged := [str(run.id) for run in chosen if run.id not in view["runs"]]:
        notes.append(f"Damaged runs are left out: {', '.join(damaged)}.")
    references = [f"s{sweep.number}"] if sweep else as_references(view["runs"])
    return as_json({**view, "notes": [*notes, *view["notes"]], "references": references})


@api.get("/curves")
def curves() -> Response:
    chosen, notes = asked_runs()
    found = reader().curves(chosen, _asked_options())
    found.notes[:0] = notes
    return as_json(found)


@api.get("/curves.<any(pdf, svg, png, csv):kind>")
def figure(kind: str) -> Response:
    """What `runyard plot` would write."""
    options = _asked_options()
    found = reader().curves(asked_runs()[0], options)
    found.charts = [chart for chart in found.charts if chart.lines]
    if not found.charts:
        raise UserError("there is nothing to draw.")
    labels = legend_labels(found, {})
    name = secure_filename(found.charts[0].metric)[:100] if len(found.charts) == 1 else ""
    name = f"{name or 'curves'}.{kind}"
    if kind == "csv":
        response = Response(reader().curves_csv(found, labels, options), mimetype="text/csv")
        response.headers.set("Content-Disposition", "attachment", filename=name)
        return response
    from runyard.ui import picture  # Matplotlib takes half a second to import

    for chart in found.charts:
        chart.metric = visible(chart.metric)
    with _drawing:
        content = picture.draw(
            found, labels, kind, log="log" in request.args, look=Look(x_range=options.span)
        )
    return _download(content, name)


@api.get("/samples")
def samples() -> Response:
    (chosen, notes), summaries = asked_runs(), []
    if len(chosen) > MOST_COMPARED:
        notes.append(f"Only the first {MOST_COMPARED} of {len(chosen):,} runs are shown.")
    for run in chosen[:MOST_COMPARED]:
        try:
            summaries.append(reader().summary(run.id))
        except (RunyardError, OSError) as error:
            notes.append(f"Run {run.id} is left out: {error}")
    view = samples_view(summaries, request.args.get("step", type=int), reader().secrets)
    return as_json({**view, "notes": notes})


@api.get("/sweeps")
def sweeps() -> Response:
    return as_json(sweep_list(reader().home.sweeps(), reader().summaries()))


@api.get("/sweeps/<int:number>")
def sweep(number: int) -> Response:
    home = reader().home
    if (found := home.sweep(f"s{number}")) is None:
        raise NotThere(f"there is no sweep s{number}.")
    check_whole_path(found.path, home.path)
    trials = list(reader().summaries(home.existing(found.record().runs)).values())
    metric, goal, at = map(request.args.get, ("metric", "goal", "at"))
    return as_json(sweep_view(found, trials, metric, goal, at))


@api.get("/diff")
def diff() -> Response:
    numbers = [reader().home.run(request.args[side].strip()).id for side in "ab"]
    return as_json(diff_view(*map(reader().summary, numbers)))


def _asked_options() -> Options:
    given = request.args
    if (axis := given.get("x", "step")) not in typing.get_args(Axis):
        raise UserError(f"curves are drawn by step, time or tokens, not by '{axis}'.")
    return Options(
        metrics=given.getlist("metric"),
        axis=typing.cast(Axis, axis),
        smoothing=min(max(asked_number("smooth", 0), 0), MOST_SMOOTHING),
        seeds="seeds" in given,
        span=(asked_number("from", -math.inf), asked_number("to", math.inf)),
    )


def _download(content: bytes, name: str) -> Response:
    return send_file(io.BytesIO(content), as_attachment=True, download_name=name)


def _shell(**_: object) -> str:
    home = re.sub(rf"^{re.escape(os.path.expanduser('~'))}/", "~/", str(reader().home.path))
    return render_template("page.html", home=home, styles=assets.styles())


def _failure(error: Exception) -> ResponseReturnValue:
    if isinstance(error, HTTPException):
        message, code = error.description, error.code or 500
    else:
        message = str(error)
        code = 404 if isinstance(error, NotThere) else 400 if isinstance(error, UserError) else 422
    is_view = code == 404 and not request.path.startswith(("/api/", "/static/"))
    return (_shell() if is_view else {"error": message}), code
