"""What a notice says."""

from collections import Counter
from typing import Any

from runyard.store.run import Run
from runyard.store.status import SETTLED, summarize, summarize_all
from runyard.store.sweeps import Sweep, SweepRecord

Facts = dict[str, Any]


def of_run(run: Run) -> Facts:
    summary = summarize(run)
    name, status = summary.record.job.name, summary.state.status
    cause = _cause(run) if status not in (*SETTLED, "cancelled") else ""
    values = [f"{key}={value:.6g}" for key, value in summary.metrics.items() if value is not None]
    lines = [f"Run {run.id} ({name}): {status}", cause, " ".join(values[:10])]
    facts = {"run": run.id, "name": name, "status": status, "cause": cause, "metrics": summary.metrics}
    return facts | {"text": "\n".join(filter(None, lines))}


def of_sweep(sweep: Sweep, rules: SweepRecord, trials: list[Run]) -> Facts:
    summaries = summarize_all(trials)
    counts = Counter(summary.state.status for summary in summaries)
    broken = [summary for summary in summaries if summary.state.status not in (*SETTLED, "cancelled")]
    status = "failed" if broken else "cancelled" if counts["cancelled"] else "done"
    cause = f"Run {broken[0].run.id}: {_cause(broken[0].run)}" if broken else ""
    tally = ", ".join(f"{number} {kind}" for kind, number in counts.items())
    lines = [
        f"Sweep {sweep.label} ({rules.name}): {tally}",
        cause,
        f"`runyard table {sweep.label}` ranks it.",
    ]
    results = [
        {"run": one.run.id, "name": one.record.job.name, "status": one.state.status, "metrics": one.metrics}
        for one in summaries
    ]
    facts = {"sweep": sweep.label, "name": rules.name, "status": status, "cause": cause, "runs": results}
    return facts | {"text": "\n".join(filter(None, lines))}


def _cause(run: Run) -> str:
    from runyard.diagnose import diagnose_run

    diagnosis = diagnose_run(run)
    return diagnosis.findings[0].cause if diagnosis.findings else diagnosis.headline


def of_hang(run: Run, summary: str) -> Facts:
    name = run.record().job.name
    text = f"Run {run.id} ({name}) may be hanging: {summary}. It is still running."
    return {"run": run.id, "name": name, "status": "hanging", "cause": summary, "text": text}
