"""The page's addresses. Each view's address gives the same shell, whose script asks `/api` for the data."""

import math
import os
import re
import typing
from typing import Any

import msgspec
from flask import Blueprint, Flask, Response, current_app, render_template, request, send_file
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from runyard.base.errors import RunyardError, UserError
from runyard.store.samples import samples
from runyard.store.status import LIVE
from runyard.ui import assets
from runyard.ui.chart import MOST_SMOOTHING, Options
from runyard.ui.containment import check_whole_path
from runyard.ui.guard import protect
from runyard.ui.log_view import log_files, log_piece
from runyard.ui.reader import NotThere, Reader
from runyard.ui.run_table import Query, run_table
from runyard.ui.run_view import diff_view, run_view, sample_text
from runyard.ui.series import Axis
from runyard.ui.sweep_view import sweep_list, sweep_view

_VIEWS = (
    "/",
    "/curves",
    "/diff",
    "/sweeps",
    "/sweeps/<int:number>",
    "/runs/<int:number>",
    "/runs/<int:number>/<any(settings, log, samples):tab>",
)

api = Blueprint("api", __name__, url_prefix="/api")


def create_app(reader: Reader, token: str) -> Flask:
    app = Flask(__name__, static_folder=assets.STATIC, template_folder=assets.TEMPLATES)
    app.extensions["reader"] = reader
    protect(app, token)
    for view in _VIEWS:
        app.add_url_rule(view, view_func=_shell)
    plotly = assets.plotly_script()
    app.add_url_rule("/plotly.js", "plotly", lambda: send_file(plotly, "text/javascript"))
    app.register_blueprint(api)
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
        page=given.get("page", 1, int),
    )
    return _json(run_table(_reader().home, _reader().look(), query))


@api.get("/curves")
def curves() -> Response:
    given = request.args
    if (axis := given.get("x", "step")) not in typing.get_args(Axis):
        raise UserError(f"curves are drawn by step, time or tokens, not by '{axis}'.")
    options = Options(
        metrics=given.getlist("metric"),
        axis=typing.cast(Axis, axis),
        smoothing=min(max(_number("smooth", 0), 0), MOST_SMOOTHING),
        seeds="seeds" in given,
        span=(_number("from", -math.inf), _number("to", math.inf)),
    )
    references = given.get("runs", "").replace(",", " ").split()
    return _json(_reader().curves(_reader().home.select(references), options))


@api.get("/sweeps")
def sweeps() -> Response:
    return _json(sweep_list(_reader().home.sweeps(), _reader().summaries()))


@api.get("/sweeps/<int:number>")
def sweep(number: int) -> Response:
    home = _reader().home
    if (found := home.sweep(f"s{number}")) is None:
        raise NotThere(f"there is no sweep s{number}.")
    check_whole_path(found.path, home.path)
    trials = list(_reader().summaries(home.existing(found.record().runs)).values())
    return _json(sweep_view(found, trials, request.args.get("metric"), request.args.get("goal")))


@api.get("/runs/<int:number>")
def run(number: int) -> Response:
    summary, others = _reader().summary(number), _reader().summaries()
    with _reader().series(summary.run) as series:
        return _json({**run_view(summary, series, others), "logs": list(log_files(summary.run))})


@api.get("/runs/<int:number>/why")
def why(number: int) -> Response:
    return _json(_reader().diagnosis(number))


@api.get("/runs/<int:number>/log")
def log(number: int) -> Response:
    summary = _reader().summary(number)  # first, so that a run seen as ended has all of its log read
    if (path := log_files(summary.run).get(request.args.get("file", ""))) is None:
        raise NotThere(f"run {number} has no such log.")
    if "download" in request.args:
        return send_file(path, "text/plain", as_attachment=True, download_name=f"run-{number}-{path.name}")
    after, before = (request.args.get(name, type=_offset) for name in ("after", "before"))
    return _json({**log_piece(path, after=after, before=before), "live": summary.state.status in LIVE})


@api.get("/runs/<int:number>/samples/<int:step>/<name>")
def sample(number: int, step: int, name: str) -> Response:
    for found in samples(_reader().run(number)):
        if (found.step, found.name) == (step, name):
            return send_file(found.path, "image/png") if found.is_picture else _json(sample_text(found))
    raise NotThere(f"run {number} has no sample '{name}' at step {step}.")


@api.get("/diff")
def diff() -> Response:
    reader = _reader()
    return _json(diff_view(*(reader.summary(reader.home.run(request.args[side]).id) for side in "ab")))


def _shell(**_: object) -> str:
    modules = sorted(path.relative_to(assets.STATIC).as_posix() for path in assets.STATIC.rglob("*.js"))
    home = re.sub(rf"^{re.escape(os.path.expanduser('~'))}/", "~/", str(_reader().home.path))
    return render_template("page.html", home=home, styles=assets.STYLES, modules=modules)


def _failure(error: Exception) -> ResponseReturnValue:
    if isinstance(error, HTTPException):
        message, code = error.description, error.code or 500
    else:
        message = str(error)
        code = 404 if isinstance(error, NotThere) else 400 if isinstance(error, UserError) else 422
    is_view = code == 404 and not request.path.startswith(("/api/", "/static/"))
    return (_shell() if is_view else {"error": message}), code


def _json(value: Any) -> Response:
    """An answer that has not changed is not sent again, which matters through a tunnel."""
    response = Response(msgspec.json.encode(value), mimetype="application/json")
    response.add_etag()
    response.make_conditional(request)
    return response


def _reader() -> Reader:
    return current_app.extensions["reader"]


def _number(name: str, default: float) -> float:
    value = request.args.get(name, default, float)
    return default if math.isnan(value) else value


def _offset(text: str) -> int:
    return max(int(text), 0)
