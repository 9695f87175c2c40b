"""A split's metrics, from a row for each question."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import write_atomic
from runyard.base.units import count
from runyard.train.recipe import Row

COUNTS = ("true_positives", "false_positives", "false_negatives")


def summarize(rows: Sequence[Row]) -> dict[str, float]:
    """Accuracies are in percent, as the challenge gives them, and the rest as AllenNLP does."""
    if not (scored := [row for row in rows if "accuracy" in row]):
        return {"questions": len(rows)}
    kinds: dict[str, list[Row]] = {}
    for row in scored:
        kinds.setdefault(re.sub(r"\W+", "_", row["type"].lower()), []).append(row)
    return {
        "accuracy": 100 * mean(scored, "accuracy"),
        **{f"accuracy_{kind}": 100 * mean(kinds[kind], "accuracy") for kind in sorted(kinds)},
        "vqa_score": mean(scored, "vqa_score"),
        **f1({name: mean(scored, name) for name in COUNTS}),
        "loss": mean(scored, "loss"),
    }


def f1(counts: Mapping[str, float]) -> dict[str, float]:
    """Micro-averaged over every pair of a question and an answer."""
    right, wrong, missed = (counts[name] for name in COUNTS)
    return {
        "precision": right and right / (right + wrong),
        "recall": right and right / (right + missed),
        "fscore": right and 2 * right / (2 * right + wrong + missed),
    }


def mean(rows: Sequence[Row], name: str) -> float:
    return math.fsum(row[name] for row in rows) / len(rows)


def write_results(rows: Sequence[Row], path: Path) -> None:
    """The file that the VQA challenge's server and script take."""
    results = [{"question_id": row["id"], "answer": row["answer"]} for row in rows]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, json.dumps(results).encode())
    except OSError as error:
        raise UserError(f"eval.results: cannot write {path}: {error.strerror}.") from None
    notice(f"Wrote {count(len(rows), 'answer')} for data.{rows[0]['split']} to {path}.")
