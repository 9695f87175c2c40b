"""`show` and `metrics`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import click

from runyard.base.console import notice
from runyard.base.errors import UserError, did_you_mean
from runyard.base.units import count, first_few, format_duration, format_size
from runyard.cli.completion import run_argument
from runyard.cli.output import cell, format_table, json_option, print_csv, print_json, visible
from runyard.cli.plan import config_lines, job_facts
from runyard.cli.ranking import print_ranking
from runyard.cli.selection import takes_values
from runyard.launch.backend.interface import refresh
from runyard.spec.goals import Goal
from runyard.store.environments import changes_between, changes_since_submission, environments_of
from runyard.store.home import Home
from runyard.store.metrics import attempt_rows, by_step, history, sources_of
from runyard.store.query.describe import describe_fully, describe_run
from runyard.store.query.results import has_diverged, read_results
from runyard.store.records import Environment
from runyard.store.status import Summary, summarize, summarize_all
from runyard.store.tickets import slot_of
from runyard.store.usage import Usage, joined, run_usage


@click.command()
@run_argument
@takes_values
@json_option
def show(reference: str, at: str | None, goals: dict[str, Goal], as_json: bool) -> None:
    """Show what a run is, how it went, and where its files are; or a sweep's ranking."""
    refresh(home := Home.find())
    if (sweep := home.sweep(reference)) is not None:
        if as_json:
            rules = sweep.record()
            trials = read_results(summarize_all(home.existing(rules.runs)), at, goals=goals, sweep=rules)
            print_json([describe_run(summary) for summary in trials.summaries])
        else:
            print_ranking(sweep, at, goals)
        return
    results = read_results([summarize(home.run(reference))], at, goals=goals)
    (summary,) = results.summaries
    described = describe_fully(summary)
    if as_json:
        print_json(described)
        return
    state = summary.state
    print(
        f"run {summary.run.id} ({visible(described['name'])}): {state.status}"
        + (f", {visible(state.reason)}" if state.reason else ", diverged" * has_diverged(summary))
    )
    sections: dict[str, Sequence[Sequence[str]]] = {
        "": job_facts(summary.record.job)
        + [(label, visible(text)) for label, text in _facts(summary, described) if text],
        "config": config_lines(described["config"]),
        "reported by the script": config_lines(described["reported"]),
        f"metrics ({visible(results.taken)})": [
            (visible(name), cell(value) or "nan") for name, value in summary.metrics.items()
        ],
        "evaluations": [_evaluation_line(evaluation) for evaluation in described["evaluations"]],
        "attempts": [_attempt_line(attempt) for attempt in described["attempts"]],
    }
    for title, lines in sections.items():
        if lines:
            print((f"\n{title}\n" if title else "") + format_table(None, lines, "  "))


@click.command()
@run_argument
@click.argument("names", metavar="[METRIC]...", nargs=-1)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option(
    "--attempt",
    type=int,
    metavar="N",
    help="Print this attempt's rows, even those that a later one replaced.",
)
@click.option(
    "--pattern",
    "patterns",
    multiple=True,
    metavar="REGEX",
    help="Read a finished run's log again with this pattern, and replace the metrics from that log.",
)
@click.option(
    "--reset-pattern", is_flag=True, help="Undo --pattern: bring back the metrics that it replaced."
)
@click.option("--sources", is_flag=True, help="Say where each metric came from, in place of its values.")
@json_option
def metrics(
    reference: str,
    names: tuple[str, ...],
    patterns: tuple[str, ...],
    reset_pattern: bool,
    attempt: int | None,
    sources: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Print a run's metrics, one row a step: all of them, or those named."""
    run = Home.find().run(reference)
    if patterns and reset_pattern:
        raise UserError("give either --pattern or --reset-pattern.")
    if patterns or reset_pattern:
        from runyard.printed.stored_log import apply_patterns, reset_patterns

        notice(apply_patterns(run, list(patterns)) if patterns else reset_patterns(run))
    attempts = {one.number: one for one in run.attempts()}
    if attempt is not None and attempt not in attempts:
        raise UserError(f"run {run.id} has no attempt {attempt}; its last is {run.latest().number}.")
    rows = history(run) if attempt is None else by_step(attempt_rows(attempts[attempt]))
    known = list(dict.fromkeys(name for row in rows for name in row if name != "step"))
    for name in names:
        if name not in known:
            raise UserError(f"run {run.id} has no metric '{name}'. {did_you_mean(name, known)}")
    if sources:
        found = sources_of(attempts.values() if attempt is None else [attempts[attempt]])
        _print_sources({name: found.get(name, "") for name in names or known}, as_csv, as_json)
        return
    header = ["step", *(names or known)]
    rows = [{name: row[name] for name in header if name in row} for row in rows]
    rows = [row for row in rows if len(row) > 1]
    if as_json:
        print_json(rows)
    elif as_csv:
        print_csv(header, [list(map(row.get, header)) for row in rows])
    elif rows:
        print(
            format_table(
                header,
                [[(cell(row[name]) or "nan") if name in row else "" for name in header] for row in rows],
            )
        )
    else:
        from runyard.printed.stored_log import advice_on_no_metrics

        notice(advice_on_no_metrics(run))


def _print_sources(sources: dict[str, str], as_csv: bool, as_json: bool) -> None:
    if as_json:
        print_json(sources)
    elif as_csv:
        print_csv(["metric", "source"], list(map(list, sources.items())))
    else:
        print(format_table(["metric", "source"], [list(map(visible, pair)) for pair in sources.items()]))


def _facts(summary: Summary, described: dict[str, Any]) -> list[tuple[str, str]]:
    record = summary.record
    hardware = next(
        (attempt["hardware"] for attempt in reversed(described["attempts"]) if attempt["hardware"]), None
    )
    facts = [("folder", described["path"]), ("file", record.file or ""), ("sweep", described["sweep"] or "")]
    if not (target := (last := summary.run.latest()).request().target).is_local:
        facts.append(("target", target.name))
    if (slot := slot_of(last)) is not None and slot.job():
        facts.append(("Slurm job", f"{slot.job()}, from {slot.ticket.script_path}"))
    if (parent := record.parent) is not None:
        facts.append(
            ("forked from", f"run {parent.id}" + ("" if parent.step is None else f" at step {parent.step}"))
        )
    if record.files_of:
        facts.append(("files of", f"run {record.files_of}, copied at its start"))
    if (code := record.code) is not None:
        facts.append(
            ("code", f"{code.root}, " + (f"snapshot {code.snapshot}" if code.snapshot else "run in place"))
        )
        changes = (
            f", with uncommitted changes ({described['uncommitted_changes'] or 'new files'})"
            if code.dirty
            else ""
        )
        facts.append(
            ("commit", f"{code.commit} on {code.branch or 'no branch'}{changes}" if code.commit else "")
        )
    if edited := sorted({path for attempt in described["attempts"] for path in attempt["edited_code"]}):
        facts.append(("edited", f"{first_few(edited)}, while it ran; it may have run the edit"))
    if changed := sorted({path for attempt in described["attempts"] for path in attempt["changed_data"]}):
        facts.append(("changed", f"{first_few(changed)}, between submission and start"))
    if any(attempt["ended"] and not attempt["is_data_checked"] for attempt in described["attempts"]):
        facts.append(("not known", "it ended before all its data was checked for changes since submission"))
    if (outcome := summary.state.outcome) is not None and outcome.wrote:
        facts.append(("inputs", f"{first_few(sorted(outcome.wrote))} changed while it waited or ran"))
    facts += _python_facts(environments_of(summary.run))
    if hardware is not None:
        parts = [
            hardware["processor"],
            count(hardware["cpus"], "CPU"),
            format_size(hardware["memory"]),
            *hardware["gpus"],
        ]
        facts.append(("hardware", ", ".join(parts)))
    if samples := run_usage(summary.run):
        facts.append(("used", _usage_line(joined(samples))))
    return [
        *facts,
        (
            "chosen",
            " ".join(f"{key}={value}" for key, value in described["choices"].items() if key != "processor"),
        ),
        *(("not exact", reason) for reason in described["inexact_because"]),
        ("checkpoints", ", ".join(map(str, described["checkpoints"]))),
        ("tags", ", ".join(summary.tags)),
        *(("note", note) for note in summary.notes),
    ]


def _python_facts(environments: list[Environment]) -> Iterator[tuple[str, str]]:
    if not environments:
        return
    last = environments[-1]
    yield "python", f"{last.python}, {count(len(last.packages), 'package')}, {last.interpreter}"
    if changes := changes_since_submission(last):
        yield "packages", f"{first_few(changes)}, after submission"
    for before, after in itertools.pairwise(environments):
        if changes := changes_between(before, after):
            yield "packages", f"{first_few(changes)}, between attempts"
    for library in {
        (one.place, one.digest): one for found in environments for one in found.libraries
    }.values():
        commit = f", commit {library.commit[:12]}" if library.commit else ""
        yield "library", f"{library.place}{commit}, digest {library.digest[:12] or 'unknown'}"
    for doubt in dict.fromkeys(doubt for found in environments for doubt in found.doubts):
        yield "not known", doubt


def _usage_line(whole: Usage) -> str:
    line = f"{whole.cpus:.1f} CPUs on average, {format_size(whole.memory)} of memory at most"
    if whole.gpu_percent is not None and whole.gpu_memory is not None:
        line += f"; GPUs {whole.gpu_percent:.0f}% busy, {format_size(whole.gpu_memory)} at most"
    return line


def _evaluation_line(evaluation: dict[str, Any]) -> tuple[str, ...]:
    changes, values = (
        " ".join(f"{visible(name)}={cell(value) or 'nan'}" for name, value in evaluation[part].items())
        for part in ("changes", "metrics")
    )
    return f"step {evaluation['step']}", changes, values


def _attempt_line(attempt: dict[str, Any]) -> tuple[str, ...]:
    return (
        str(attempt["number"]),
        attempt["status"],
        attempt["started"] or "",
        format_duration(attempt["seconds"]) if attempt["seconds"] else "",
        attempt["host"] or "",
        "" if attempt["exit_code"] is None else f"exit code {attempt['exit_code']}",
        "" if attempt["failure"] == "code" else visible(attempt["reason"]),
    )
