"""Turns a `train.log` of UnsupervisedMT into runs to list, plot and compare. Loads without torch."""

import contextlib
import re
import shlex
from pathlib import Path
from statistics import fmean

import msgspec

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.text import decode, decode_log
from runyard.recipes.umt import directions
from runyard.recipes.umt.config import UMTConfig
from runyard.recipes.umt.flags import FLAGS
from runyard.recipes.umt.schedules import is_better_higher, weight_at
from runyard.recipes.umt.train_log import TrainLog, looks_like_log, parse_logs
from runyard.spec.flag_table import Original
from runyard.spec.job import Job
from runyard.spec.pasted import clean
from runyard.spec.settings import validate
from runyard.spec.values import Tree, assign, parse_scalar, plain
from runyard.store import records
from runyard.store.home import Home
from runyard.store.metrics import LOGGED, Row
from runyard.store.records import Ending, Outcome, Request, RunRecord
from runyard.store.run import Attempt, Run
from runyard.train.patience import patience_is_spent

_LOG_EVERY = 50
_PADDING = re.compile(r"\x00{2,}")
_WHOLE_FLAG = re.compile(r"--([\w-]+) '([^']*)'")


def is_umt_log(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(1 << 20)
    except OSError:
        return False
    text = "".join(decode_log([start]))
    if _PADDING.search(text[:200]):  # an archive that holds a log
        return False
    # A log with other NULs is still a log, so that `import_log` can say what is wrong with it.
    return looks_like_log(text.replace("\0", "").replace("\u00a0", " "))


def import_log(path: Path, home: Home) -> list[Run]:
    """One run for each experiment in the file. It has no command, so nothing in a log is ever run."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    text = "".join(decode([content], path, allow_nul=True))
    text = _PADDING.sub("", text)  # what a crash leaves of the last blocks
    if not (logs := parse_logs(clean(text, str(path)).text)):
        raise UserError(f"{path} has no records of an UnsupervisedMT log.")
    home.create()
    return [
        _make_run(log, number, path, home)
        for log, number in zip(logs, home.reserve_runs(len(logs)), strict=True)
    ]


def _make_run(log: TrainLog, number: int, path: Path, home: Home) -> Run:
    written, config = _written_settings(log), _recipe_config(log)
    rows = _rows(log, config)
    status, reason = _ending(log, config)
    job = Job(
        name=str(written.get("exp_name") or path.stem),
        directory=str(path.absolute().parent),
        description=f"Imported from {path.name}, a log of UnsupervisedMT",
        config=config.model_dump(mode="json") if config else written,
    )
    if not rows:
        notice(
            f"warning: the log of {job.name} ends before its first losses or scores, so it has only settings."
        )
    last = {name: value for row in rows for name, value in row.items()}
    outcome = Outcome(
        status=status, reason=reason, time=log.started + log.seconds, seconds=log.seconds, metrics=last
    )

    def fill(folder: Path) -> None:
        attempt = folder / Attempt.folder_name(1)
        (attempt / "log.txt").write_text("\n".join(log.lines) + "\n", encoding="utf-8")
        (attempt / LOGGED).write_bytes(msgspec.json.Encoder().encode_lines(rows))
        records.write(attempt / "outcome.json", outcome)

    record = RunRecord(id=number, created=log.started, job=job, file=str(path.absolute()))
    return home.create_run(record, Request(job=job, submitted=log.started, launcher="import"), fill).run


def _written_settings(log: TrainLog) -> Tree:
    """Under the original's names. A flag that is cut off is left out."""
    flags = dict(_WHOLE_FLAG.findall(log.parameters.get("command", "")))
    texts = {key: text for key, text in log.parameters.items() if key != "command"} | flags
    return {key: plain(parse_scalar(text)) for key, text in texts.items()}


def _recipe_config(log: TrainLog) -> UMTConfig | None:
    """None unless the command is whole, and asks for nothing that the recipe lacks."""
    command = log.parameters.get("command", "")
    if not re.search(r"""--exp_id "[^"]*"$""", command):
        return None
    with contextlib.suppress(UserError, ValueError):
        settings: Tree = {}
        for key, value in FLAGS(Original(flags=shlex.split(command[command.index("--") :]))).config.items():
            settings = assign(settings, key, value)
        return validate(UMTConfig, settings)
    return None


def _rows(log: TrainLog, config: UMTConfig | None) -> list[Row]:
    trained = directions.training_directions(config) if config else []
    rows: dict[int, Row] = {step: dict(values) for step, values in log.progress.items()}
    for step, row in rows.items():
        weights = {f"train/{each.name}/loss": weight_at(each.weight, step) for each in trained}
        if weights and all(name in row for name, weight in weights.items() if weight):
            row["train/loss"] = sum(weight * row.get(name, 0) for name, weight in weights.items())
    step = -1
    for epoch, evaluation in sorted(log.evaluations.items()):
        # Progress is shown every 50 iterations, but the settings tell where an epoch ends.
        exact = (
            (epoch + 1) * config.train.eval_every
            if config and isinstance(config.train.eval_every, int)
            else -1
        )
        fits = 0 <= exact - evaluation.after < _LOG_EVERY or (config is not None and not log.progress)
        step = max(step + 1, exact if fits else evaluation.after or epoch)
        if evaluation.scores:
            rows.setdefault(step, {}).update(
                {"epoch": epoch, **evaluation.scores, **_mean_bleu(evaluation.scores)}
            )
    return [{"step": step, **rows[step]} for step in sorted(rows)]


def _mean_bleu(scores: dict[str, float]) -> dict[str, float]:
    means = {}
    for split in ("valid", "test"):
        pairs = {
            key: match for key in scores if (match := re.fullmatch(rf"{split}/bleu_([^_]+)_([^_]+)", key))
        }
        if pairs and all(f"{split}/bleu_{pair[2]}_{pair[1]}" in pairs for pair in pairs.values()):
            means[f"{split}/bleu"] = fmean(scores[key] for key in pairs)
    return means


def _ending(log: TrainLog, config: UMTConfig | None) -> tuple[Ending, str]:
    """A log counts as finished only if its own settings say that training was over."""
    if log.failure:
        return "failed", log.failure
    scored = [evaluation for _, evaluation in sorted(log.evaluations.items()) if evaluation.scores]
    if config is not None and scored:
        train = config.train
        if scored[-1].epoch + 1 >= (train.epochs or 0):
            return "done", ""
        if train.metric is not None:
            key = f"valid/{train.metric}"
            scores = [each.scores[key] for each in scored if key in each.scores]
            if patience_is_spent(train, scores, higher_is_better=is_better_higher(train.metric)):
                return "done", ""
    return "interrupted", "its log ends before its training does"
