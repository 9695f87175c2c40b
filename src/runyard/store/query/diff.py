"""How two runs differ: in settings, code, data, environment and results."""

import difflib
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from runyard.base.units import first_few
from runyard.spec.secret_files import redact
from runyard.spec.template import recorded_command
from runyard.spec.values import flatten
from runyard.store.environments import facts_of
from runyard.store.privacy import secret_check
from runyard.store.query.reported import overruled, reported_of
from runyard.store.records import Code
from runyard.store.snapshots import Snapshots, is_script, is_source
from runyard.store.status import Summary

Pairs = dict[str, tuple[Any, Any]]

_JOB_KEYS = (
    "recipe command env resources mounts image inputs shared needs resume retries hang_timeout "
    "metric_patterns track"
).split()


def differences(first: Summary, second: Summary) -> dict[str, Pairs]:
    """By section, each key that differs, with its two values. None stands for an absent one."""
    sections = {
        "settings": _settings,
        "code": _code,
        "data": _data,
        "environment": _environment,
        "results": _results,
    }
    found = {name: _differing(facts(first), facts(second)) for name, facts in sections.items()}
    found["code"] |= {
        path: (a and a[:12], b and b[:12]) for path, (a, b) in changed_files(first, second).items()
    }
    return found


def differing_commands(first: Summary, second: Summary, settings: Pairs) -> Pairs:
    """The entry of `settings` for the commands, if it has one, with each as it ran and not as a template."""
    key = "job.command" if "job.command" in settings else "command"
    if key not in settings or first.record.job.command == second.record.job.command:
        return {}
    commands = (recorded_command(summary.record.job) for summary in (first, second))
    old, new = (shlex.join(one) if isinstance(one, list) else one for one in commands)
    return {key: (old, new)}


def is_data_unknown(first: Summary, second: Summary) -> bool:
    """A command's data is recorded only through `inputs`, so without them it cannot be called the same."""
    jobs = (summary.record.job for summary in (first, second))
    return any(job.command is not None and job.recipe is None and job.inputs is None for job in jobs)


def changed_files(first: Summary, second: Summary) -> Pairs:
    """Each file's content in the two snapshots, by its checksum. The job files count as settings."""
    if not all(summary.record.code and summary.record.code.stored for summary in (first, second)):
        return {}
    changed = _differing(_files(first), _files(second))
    if _runs_in_place(first) != _runs_in_place(second):  # only the other has a record of what is not source
        changed = {path: pair for path, pair in changed.items() if all(pair) or is_source(path)}
    for summary in (first, second):
        assert summary.record.code is not None
        if (
            (file := summary.record.file)
            and not is_script(file)
            and Path(file).is_relative_to(summary.record.code.root)
        ):
            changed.pop(Path(file).relative_to(summary.record.code.root).as_posix(), None)
    return changed


def code_patch(first: Summary, second: Summary) -> list[str]:
    """The changed files as a unified diff, without their secrets."""
    store, lines = Snapshots(first.run.path.parent), []
    known = secret_check([first.run, second.run]).known
    for path, checksums in changed_files(first, second).items():
        contents = [store.content_path(sha256).read_bytes() if sha256 else b"" for sha256 in checksums]
        if any(b"\0" in content for content in contents):
            lines.append(f"{path} is binary, and differs")
        else:
            old, new = (redact(content.decode(errors="replace"), known).splitlines() for content in contents)
            lines += difflib.unified_diff(
                old, new, f"{first.run.id}/{path}", f"{second.run.id}/{path}", lineterm=""
            )
    return lines


def _differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> Pairs:
    pairs = {key: (first.get(key), second.get(key)) for key in {**first, **second}}
    return {
        key: (a, b) for key, (a, b) in pairs.items() if a != b or isinstance(a, bool) != isinstance(b, bool)
    }


def _settings(summary: Summary) -> dict[str, Any]:
    job = summary.record.job
    keys = flatten(msgspec.to_builtins({key: getattr(job, key) or None for key in _JOB_KEYS}))
    config = flatten(job.config)
    return {
        **reported_of(summary),
        **config,
        **overruled(summary),
        **{f"job.{key}" if key in config else key: value for key, value in keys.items()},
    }


def _code(summary: Summary) -> dict[str, Any]:
    code = summary.record.code or Code(root="", snapshot=None)
    facts = {"git commit": code.commit, "run in place": _runs_in_place(summary)}
    if code.root and code.stored is None:  # so it must not pass for the same as another's
        facts[f"files of run {summary.run.id}"] = "not recorded"
    if edited := sorted({path for attempt in summary.run.attempts() for path in attempt.edited_code()}):
        facts[f"edited during run {summary.run.id}"] = ", ".join(edited)
    return facts


def _runs_in_place(summary: Summary) -> bool:
    return summary.record.code is not None and summary.record.code.snapshot is None


def _files(summary: Summary) -> dict[str, str]:
    assert summary.record.code is not None and summary.record.code.stored is not None
    snapshot = Snapshots(summary.run.path.parent).read(summary.record.code.stored)
    return {path: entry.sha256 for path, entry in snapshot.files.items()}


def data_of(summary: Summary) -> dict[str, Any]:
    record, outcome = summary.record, summary.state.outcome
    weights = {f"weights of {key}": pin for key, pin in record.weights.items()}
    revisions = {f"revision of {name}": commit for name, commit in record.revisions.items()}
    moved = {
        key: f"{record.data[key]}, then {now or 'none'}" if record.data.get(key) else now
        for key, now in (outcome.wrote if outcome else {}).items()
    }
    return record.data | moved | weights | revisions | needs_of(summary)


def needs_of(summary: Summary) -> dict[str, str]:
    outcome = summary.state.outcome
    return {f"files of run {number}": digest for number, digest in (outcome.needs if outcome else {}).items()}


def _data(summary: Summary) -> dict[str, Any]:
    changed = {path for attempt in summary.run.attempts() for path in attempt.changed_data()}
    return data_of(summary) | {"changed after submission": first_few(sorted(changed)) if changed else None}


def _environment(summary: Summary) -> dict[str, Any]:
    attempt = summary.run.latest()
    start, training = attempt.start(), attempt.training()
    facts: dict[str, Any] = {**facts_of(summary.run)}
    if start is not None:
        facts |= {"host": start.supervisor.host, "threads": start.threads, **start.hardware}
    if training is not None:
        facts |= {key: training.choices.get(key) for key in ("threads", "device", "precision")}
    return facts


def _results(summary: Summary) -> dict[str, Any]:
    return {**summary.metrics, "status": summary.state.status, "exit_code": summary.state.exit_code}
