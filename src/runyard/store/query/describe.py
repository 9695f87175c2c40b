"""A run as plain data, for `--json` and for notebooks."""

import datetime
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from runyard.spec.job import Job, Resources
from runyard.spec.template import env_of, fields_in, recorded_command
from runyard.spec.values import as_text, flatten
from runyard.store.checkpoints import checkpoints
from runyard.store.evaluations import evaluations
from runyard.store.query.reported import overruled, reported_of, telling_settings
from runyard.store.query.results import has_diverged
from runyard.store.run import Attempt
from runyard.store.status import State, Summary, attempt_state
from runyard.store.tickets import job_of

_PROGRAM = "program"
_NO_RESOURCES = Resources()


def describe_run(summary: Summary) -> dict[str, Any]:
    record, state = summary.record, summary.state
    return {
        "id": summary.run.id,
        "name": record.job.name,
        "status": state.status,
        "diverged": has_diverged(summary),
        "exit_code": state.exit_code,
        "reason": state.reason,
        "path": summary.run.folder,
        "parent": record.parent and record.parent.id,
        "parent_step": record.parent and record.parent.step,
        "sweep": record.trial and f"s{record.trial.sweep}",
        "recipe": record.job.recipe,
        "created": timestamp(record.created),
        "seconds": state.seconds,
        "tags": summary.tags,
        "notes": summary.notes,
        "config": record.job.config,
        "reported": reported_of(summary, contradicting=True),
        "metrics": summary.metrics,
    }


def describe_fully(summary: Summary) -> dict[str, Any]:
    run, record, job = summary.run, summary.record, summary.record.job
    attempts = [attempt for attempt in run.attempts() if attempt.number > 0]
    trainings = [training for attempt in attempts if (training := attempt.training())]
    patch = attempts[-1].patch_path
    return msgspec.to_builtins(
        {
            **describe_run(summary),
            "description": job.description,
            "command": recorded_command(job),
            "env": env_of(job),
            "resources": job.resources,
            "file": record.file,
            "output": str(run.output_dir),
            "code": record.code,
            "uncommitted_changes": str(patch) if patch.exists() else None,
            "data": record.data,
            "needs": record.needs,
            "environment": attempts[-1].environment(),
            "exact": not trainings[-1].inexact if trainings else None,
            "inexact_because": trainings[-1].inexact if trainings else [],
            "choices": trainings[-1].choices if trainings else {},
            "checkpoints": [found.step for found in checkpoints(run)],
            "evaluations": evaluations(run),
            "attempts": [_describe_attempt(attempt) for attempt in attempts],
        }
    )


def settings_of(summary: Summary) -> dict[str, Any]:
    """The config by dotted key, as the script used it, and then the rest of the job by `job_settings`."""
    settings = flatten(summary.record.job.config) | overruled(summary)
    for key, value in job_settings(summary.record.job).items():
        settings[f"job.{key}" if key in settings else key] = value
    return settings


def all_settings_of(summary: Summary) -> dict[str, Any]:
    """With those that its script reported."""
    return reported_of(summary) | settings_of(summary)


def job_settings(job: Job) -> dict[str, Any]:
    """Its variables as `env.NAME`, its command's switches such as `--amp`, and the keys that it sets."""
    settings: dict[str, Any] = {}
    if job.env:
        settings |= {f"env.{name}": text for name, text in job.env.items() if "{" not in text}
    if job.command is not None:
        settings |= _fixed_words(job.command if isinstance(job.command, str) else tuple(job.command))
    else:
        settings[_PROGRAM] = job.recipe
    if job.resources != _NO_RESOURCES:
        settings |= _resources(job.resources)
    if job.retries or job.hang_timeout or job.image:
        settings |= {
            key: getattr(job, key) for key in ("retries", "hang_timeout", "image") if getattr(job, key)
        }
    return settings


@functools.lru_cache(maxsize=1024)
def _fixed_words(command: str | tuple[str, ...]) -> dict[str, Any]:
    """What a command says besides its settings: each switch, and its other words as the program."""
    words = command.split() if isinstance(command, str) else command
    switches, program = {}, []
    for word, following in itertools.zip_longest(words, words[1:], fillvalue="-"):
        is_flag = word.startswith("-")
        if fields_in([word]) or (is_flag and fields_in([following]) and not following.startswith("-")):
            continue
        if is_flag and following.startswith("-"):
            switches[word] = True
        else:
            program.append(word)
    return {**switches, _PROGRAM: " ".join(program)}


@functools.lru_cache(maxsize=1024)
def _resources(resources: Resources) -> dict[str, Any]:
    given = msgspec.structs.asdict(resources).items()
    return {f"resources.{key}": value for key, value in given if value != getattr(_NO_RESOURCES, key)}


def varying_settings(summaries: Sequence[Summary]) -> dict[str, list[Any]]:
    """Each of `varying_keys`, with every run's value or None."""
    configs = [settings_of(summary) for summary in summaries]
    typed = {key: [config.get(key) for config in configs] for key in varying_keys(configs)}
    return typed | {key: column for key, column in telling_settings(summaries).items() if key not in typed}


def varying_keys(configs: Iterable[dict[str, Any]]) -> list[str]:
    """The settings that differ among the runs that have them, or that only some runs of a program have."""
    # Most configs have the same keys, and whole columns compare many times faster than single values.
    alike: dict[tuple[Any, tuple[str, ...]], list[Iterable[Any]]] = {}
    for config in configs:
        alike.setdefault((as_text(config.get(_PROGRAM, "")), tuple(config)), []).append(config.values())
    columns: dict[str, list[Any]] = {}
    kinds = Counter(program for program, _ in alike)
    holders = Counter((program, key) for program, keys in alike for key in keys)
    for (program, keys), rows in alike.items():
        for key, column in zip(keys, zip(*rows, strict=True), strict=True):
            columns.setdefault(key, []).extend(column)
            if holders[program, key] < kinds[program]:
                columns[key].append(None)
    return sorted((key for key, values in columns.items() if _differ(values)), key=_PROGRAM.__eq__)


def _differ(values: list[Any]) -> bool:
    if values.count(values[0]) < len(values):
        return True
    return values[0] in (0, 1) and bool in (kinds := set(map(type, values))) and len(kinds) > 1  # True == 1


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")


def _describe_attempt(attempt: Attempt) -> dict[str, Any]:
    state, start, request = attempt_state(attempt), attempt.start(), attempt.request()
    return {
        "number": attempt.number,
        "status": state.status,
        "exit_code": state.exit_code,
        "reason": state.reason,
        "failure": state.failure,
        "submitted": timestamp(request.submitted),
        "started": start and timestamp(start.time),
        "ended": state.outcome and timestamp(state.outcome.time),
        "seconds": state.seconds,
        "target": request.target.name,
        "job": job_of(attempt),
        "host": start and start.supervisor.host,
        "supervisor_pid": start and start.supervisor.pid,
        "threads": start and start.threads,
        "gpus": start and start.gpus,
        "hardware": start and start.hardware,
        "snapshot": request.code and request.code.snapshot,
        "edited_code": attempt.edited_code(),
        "changed_data": attempt.changed_data(),
        "is_data_checked": attempt.is_data_checked(),
        "log": str(attempt.log_path),
    }


def remark(state: State) -> str | None:
    """In a few words: why a run waits, or that its cluster refused it. `show` has the whole reason."""
    if state.remark:
        return state.remark
    if state.status != "queued":
        return "not submitted" if state.cause == "unsubmitted" else None
    news = state.news
    if news is not None and news.is_pending and news.sighting.detail and not news.silence:
        return news.sighting.detail
    return state.reason or None
