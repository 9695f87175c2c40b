"""A run as plain data, for `--json` and for notebooks."""

import datetime
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from runyard.spec.template import command_of, env_of
from runyard.spec.values import flatten
from runyard.store.checkpoints import checkpoints
from runyard.store.run import Attempt
from runyard.store.status import State, Summary, attempt_state
from runyard.store.tickets import job_of


def describe_run(summary: Summary) -> dict[str, Any]:
    record, state = summary.record, summary.state
    return {
        "id": summary.run.id,
        "name": record.job.name,
        "status": state.status,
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
            "command": command_of(job),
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
            "attempts": [_describe_attempt(attempt) for attempt in attempts],
        }
    )


def settings_of(summary: Summary) -> dict[str, Any]:
    """The config by dotted key, and the job's own variables as `env.NAME`."""
    job = summary.record.job
    settings = flatten(job.config)
    if job.env:
        settings |= {f"env.{name}": text for name, text in job.env.items() if "{" not in text}
    return settings


def varying_settings(summaries: Sequence[Summary]) -> dict[str, list[Any]]:
    """Each setting whose value differs among the runs that have it, with every run's value or None."""
    configs = [settings_of(summary) for summary in summaries]
    return {key: [config.get(key) for config in configs] for key in varying_keys(configs)}


def varying_keys(configs: Iterable[dict[str, Any]]) -> list[str]:
    # Most configs have the same keys, and whole columns compare many times faster than single values.
    alike: dict[tuple[str, ...], list[Iterable[Any]]] = {}
    for config in configs:
        alike.setdefault(tuple(config), []).append(config.values())
    columns: dict[str, list[Any]] = {}
    for keys, rows in alike.items():
        for key, column in zip(keys, zip(*rows, strict=True), strict=True):
            columns.setdefault(key, []).extend(column)
    return [key for key, values in columns.items() if _differ(values)]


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
        "log": str(attempt.log_path),
    }


def remark(state: State) -> str | None:
    """In a few words: why a run waits, or that its cluster refused it. `show` has the whole reason."""
    if state.status != "queued":
        return "not submitted" if state.cause == "unsubmitted" else None
    news = state.news
    if news is not None and news.is_pending and news.sighting.detail and not news.silence:
        return news.sighting.detail
    return state.reason or None
