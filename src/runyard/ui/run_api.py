"""The addresses of one run: its facts, findings, logs, samples and files."""

import os

import msgspec
from flask import Blueprint, Response, request, send_file

from runyard.spec.secrets import Secrets
from runyard.store.privacy import refuse_closed
from runyard.store.run_files import WrittenFile
from runyard.store.samples import samples
from runyard.store.status import LIVE
from runyard.ui.answers import as_json, reader
from runyard.ui.file_view import checked_file, file_list, file_text, picture_type, refuse_secrets
from runyard.ui.log_view import log_files, log_piece, search_log
from runyard.ui.reader import NotThere
from runyard.ui.run_view import run_view
from runyard.ui.usage_view import usage_curves

api = Blueprint("run", __name__, url_prefix="/api/runs/<int:number>")


@api.get("")
def facts(number: int) -> Response:
    summary, others = reader().summary(number), reader().summaries()
    logs = log_files(summary.run)
    paths = {os.path.relpath(path, summary.run.path): name for name, path in logs.items()}  # as findings have
    with reader().series(summary.run) as series:
        return as_json({**run_view(summary, series, others), "logs": list(logs), "log_paths": paths})


@api.get("/why")
def why(number: int) -> Response:
    """Findings also quote Slurm's log, which is stored with its secrets."""
    known = Secrets(reader().secrets(reader().run(number)).values)  # a copy, since concealing adds to it
    return as_json(known.conceal(msgspec.to_builtins(reader().diagnosis(number))))


@api.get("/usage")
def usage(number: int) -> Response:
    return as_json(usage_curves(reader().summary(number)))


@api.get("/log")
@api.get("/log/<any(search):search>")
def log(number: int, search: str = "") -> Response:
    summary, given = reader().summary(number), request.args  # first, so that an ended run's log is whole
    run, is_live = summary.run, summary.state.status in LIVE
    if (path := log_files(run).get(given.get("file", ""))) is None:
        raise NotThere(f"run {number} has no such log.")
    if "download" in given:
        refuse_secrets(run, path, path.name)
        return send_file(path, "text/plain", as_attachment=True, download_name=f"run-{number}-{path.name}")
    first, before = (given.get(name, type=_line_number) for name in ("first", "before"))
    with path.open("rb") as file:
        index = reader().line_index(path, file)
        if search:
            file.seek(index.start_of(file, first or 1))
            return as_json(search_log(file, given.get("q", ""), first or 1, reader().secrets(run)))
        if given.get("size", type=int) == index.size:
            return as_json({"live": is_live})
        piece = log_piece(file, index, reader().secrets(run), first=first, before=before)
    return as_json({**piece, "live": is_live})


@api.get("/samples/<int:step>/<path:name>")
def sample_picture(number: int, step: int, name: str) -> Response:
    for found in samples(reader().run(number)):
        if (found.step, found.name) == (step, name) and found.is_picture:
            return send_file(found.path, "image/png")
    raise NotThere(f"run {number} has no sample picture '{name}' at step {step}.")


@api.get("/files")
def files(number: int) -> Response:
    refuse_closed(reader().run(number))
    given = request.args
    words, page = given.get("q", ""), given.get("page", 1, int)
    return as_json(file_list(reader().files(number), words, page, only_pictures="pictures" in given))


@api.get("/file")
def file(number: int) -> Response:
    run, own, asked = reader().run(number), reader().files(number), _asked_file(number)
    if "download" in request.args:
        path, name = checked_file(run, own, asked), asked.location.name
        return send_file(path, "application/octet-stream", as_attachment=True, download_name=name)
    return as_json(file_text(run, own, asked))


@api.get("/picture")
def picture(number: int) -> Response:
    asked = _asked_file(number)
    if (kind := picture_type(asked)) is None:
        raise NotThere(f"{asked.path} is not a picture that the page shows.")
    return send_file(checked_file(reader().run(number), reader().files(number), asked), kind)


def _asked_file(number: int) -> WrittenFile:
    """A path from an address is only ever looked up among the run's files, and never opened."""
    if (found := reader().files(number).get(request.args.get("path", ""))) is None:
        raise NotThere(f"run {number} wrote no such file.")
    return found


def _line_number(text: str) -> int:
    return max(int(text), 1)
