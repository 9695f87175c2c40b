"""What the page's addresses have in common: the reader, their parameters, and JSON."""

import math
from typing import Any

import msgspec
from flask import Response, current_app, request

from runyard.store.run import Run
from runyard.ui.reader import Reader
from runyard.ui.references import named_runs


def reader() -> Reader:
    return current_app.extensions["reader"]


def as_json(value: Any) -> Response:
    return answer(msgspec.json.encode(value), "application/json")


def answer(content: bytes, kind: str) -> Response:
    """An answer that has not changed is not sent again, which matters through a tunnel."""
    response = Response(content, mimetype=kind)
    response.add_etag()
    response.make_conditional(request)
    return response


def asked_runs() -> tuple[list[Run], list[str]]:
    """With a note for each that is not there."""
    return named_runs(reader().home, request.args.get("runs", ""))


def asked_number(name: str, default: float) -> float:
    value = request.args.get(name, default, float)
    return default if math.isnan(value) else value
