"""What AllenNLP leaves in /output: `metrics.json` with its keys, the config, and the best weights.

The training metrics are means over the last epoch's logged rows.
"""

import datetime
import json
import math
import resource
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch

from runyard.base.files import link_or_copy, remove_tree, temporary_name, write_atomic
from runyard.recipes.vilbert.metrics import COUNTS, f1, mean
from runyard.store import checkpoints
from runyard.store.metrics import history
from runyard.store.run import Run
from runyard.train.recipe import Row
from runyard.train.weights.source import PROGRESS

_NAMES = ("loss", "precision", "recall", "fscore", "vqa_score")
_BEST = "best"


def write_output(run: Run, steps_per_epoch: float) -> None:
    if not (stored := checkpoints.checkpoints(run)):
        return
    best = checkpoints.best(run) or stored[-1]
    run.output_dir.mkdir(exist_ok=True)
    _link_weights(best.path, run.output_dir / _BEST)
    metrics = allennlp_metrics(history(run), best.step, stored[-1].step, steps_per_epoch) | _effort(run)
    for name, content in (("config.json", run.latest().request().job.config), ("metrics.json", metrics)):
        write_atomic(run.output_dir / name, json.dumps(content, indent=2).encode() + b"\n")


def allennlp_metrics(rows: list[Row], best_step: int, step: int, steps_per_epoch: float) -> dict[str, Any]:
    """Epochs count from 0, and `training_epochs` is one less than those run, as in AllenNLP."""
    per_epoch = max(1, math.ceil(steps_per_epoch))
    epoch, best_epoch = (max(0, at - 1) // per_epoch for at in (step, best_step))
    metrics: dict[str, Any] = {
        "best_epoch": best_epoch,
        "epoch": epoch,
        "training_start_epoch": 0,
        "training_epochs": epoch,
    }
    trained = [row for row in rows if "train/loss" in row and row["step"] <= step]
    if recent := [row for row in trained if row["step"] > epoch * per_epoch] or trained[-1:]:
        means = {name: mean(recent, f"train/{name}") for name in ("loss", "vqa_score", *COUNTS)}
        means |= f1(means)
        metrics |= {f"training_{name}": means[name] for name in _NAMES}
    parts = (("validation", "valid", step), ("best_validation", "valid", best_step), ("test", "test", step))
    for prefix, split, last in parts:
        if evaluated := [row for row in rows if f"{split}/loss" in row and row["step"] <= last]:
            metrics |= {
                f"{prefix}_{name}": evaluated[-1][f"{split}/{name}"] for name in (*_NAMES, "accuracy")
            }
    return metrics


def _effort(run: Run) -> dict[str, Any]:
    *earlier, latest = run.attempts()
    seconds = sum(outcome.seconds for attempt in earlier if (outcome := attempt.outcome()))
    seconds += time.time() - start.time if (start := latest.start()) else 0
    unit = 1 if sys.platform == "darwin" else 1024
    memory = {"worker": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    if torch.cuda.is_initialized():
        memory["gpu"] = torch.cuda.max_memory_allocated()
    return {
        "training_duration": str(datetime.timedelta(seconds=seconds)),
        **{
            f"{when}_{what}_0_memory_MB": size / 2**20
            for when in ("training", "peak")
            for what, size in memory.items()
        },
    }


def _link_weights(checkpoint: Path, target: Path) -> None:
    """Hard links, which take no space and outlive the checkpoint."""
    draft = temporary_name(target)
    try:
        left_out = shutil.ignore_patterns("optimizer*", PROGRESS, checkpoints.MANIFEST)
        shutil.copytree(checkpoint, draft, ignore=left_out, copy_function=link_or_copy)
        remove_tree(target)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
