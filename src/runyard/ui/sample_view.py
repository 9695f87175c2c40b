"""The samples of runs at one step, as data for the page and for reports."""

import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any

from runyard.spec.secret_files import redact
from runyard.spec.secrets import Secrets
from runyard.store.run import Run
from runyard.store.samples import Sample, samples
from runyard.store.status import LIVE, Summary
from runyard.ui.curves import legend

MOST_COMPARED = 12
_LONGEST = 200_000


def samples_view(
    summaries: Sequence[Summary], step: int | None, secrets_of: Callable[[Run], Secrets]
) -> dict[str, Any]:
    """At the given step, else the last. Runs sample at different steps, so each shows its newest up to it."""
    stored = [samples(summary.run) for summary in summaries]
    steps = sorted({sample.step for own in stored for sample in own})
    shown = max((one for one in steps if step is None or one <= step), default=min(steps, default=0))
    entries = legend([[summary] for summary in summaries])
    return {
        "steps": steps,
        "step": shown,
        "names": sorted({sample.name for own in stored for sample in own if sample.step <= shown}),
        "runs": [
            {
                "id": summary.run.id,
                "label": entry.label,
                "samples": [_describe(summary.run, sample, secrets_of) for sample in newest(own, shown)],
            }
            for summary, entry, own in zip(summaries, entries, stored, strict=True)
        ],
        "live": any(summary.state.status in LIVE for summary in summaries),
    }


def newest(stored: Sequence[Sample], step: float) -> list[Sample]:
    """One of each name."""
    by_name = {sample.name: sample for sample in stored if sample.step <= step}
    return [by_name[name] for name in sorted(by_name)]


def sample_text(sample: Sample) -> dict[str, Any]:
    with sample.path.open(encoding="utf-8", errors="replace") as file:
        return {"text": file.read(_LONGEST), "is_cut": bool(file.read(1))}


def _describe(run: Run, sample: Sample, secrets_of: Callable[[Run], Secrets]) -> dict[str, Any]:
    facts = {"step": sample.step, "name": sample.name}
    if sample.is_picture:
        name = urllib.parse.quote(sample.name, safe="")
        return {**facts, "picture": f"/api/runs/{run.id}/samples/{sample.step}/{name}"}
    content = sample_text(sample)
    return {**facts, **content, "text": redact(content["text"], secrets_of(run))}
