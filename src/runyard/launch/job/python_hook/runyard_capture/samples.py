"""Turns the pictures, texts and tables that libraries are given into samples.

A sample may have up to 16 MB. The first 16 items of a list are kept, and the first 200 rows of a table.
"""

from __future__ import annotations

import io
from typing import Any

from .inbox import send

_MOST_SAMPLES = 10_001  # one more than the supervisor keeps, so that it says so
_MOST_OF_A_LIST = 16
_MOST_ROWS = 200
_LARGEST = 16 << 20

_sent = 0


def report_sample(name: str, value: Any, step: int) -> None:
    global _sent
    if _sent >= _MOST_SAMPLES:
        return
    if isinstance(value, (list, tuple)):
        for place, item in enumerate(value[:_MOST_OF_A_LIST]):
            report_sample(f"{name}.{place}" if len(value) > 1 else name, item, step)
        return
    content = _content(value)
    if content and len(content) <= _LARGEST:
        _sent += 1
        data = content.encode(errors="replace") if isinstance(content, str) else content
        send({"sample": name, "step": step, "is_text": isinstance(content, str)}, data)


def _content(value: Any) -> str | bytes | None:
    """A text, or the bytes of a picture's file."""
    if isinstance(value, (str, bytes)):
        return value
    library, kind = type(value).__module__.split(".")[0], type(value).__name__
    if library == "wandb" and kind in ("Image", "Html") and value._path:
        with open(value._path, "rb") as file:
            data = file.read(_LARGEST + 1)
        return data if kind == "Image" else data.decode(errors="replace")
    if library == "wandb" and kind == "Table":
        return table_text(value.columns, value.data[:_MOST_ROWS])
    if library == "pandas" and kind == "DataFrame":
        return table_text(value.columns, value.head(_MOST_ROWS).itertuples(index=False))
    buffer = io.BytesIO()
    if library == "PIL":
        value.save(buffer, format="PNG")
    elif library == "matplotlib" and kind == "Figure":
        value.savefig(buffer, format="png")
    return buffer.getvalue()


def table_text(columns: Any, rows: Any) -> str:
    import csv
    import itertools

    def cell(value: Any) -> Any:
        return f"({type(value).__name__})" if type(value).__module__.startswith(("wandb", "PIL")) else value

    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerows(map(cell, row) for row in itertools.chain([columns], itertools.islice(rows, _MOST_ROWS)))
    return text.getvalue()
