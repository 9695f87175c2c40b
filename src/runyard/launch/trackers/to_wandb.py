"""Sends a run to Weights & Biases as one W&B run, however many attempts it took."""

import contextlib
import hashlib
import html
import os

import wandb

from runyard.store import records
from runyard.store.records import Values
from runyard.store.run import Run
from runyard.store.samples import Sample
from runyard.store.sources import Sources

_DESTINATION = ("WANDB_MODE", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT")


class WandbTracker:
    def __init__(self, run: Run) -> None:
        record = run.record()
        job, folder = record.job, run.path / "wandb"
        folder.mkdir(exist_ok=True)
        # W&B cannot take rows back, so a command that starts over becomes another run there.
        clean = (attempt.number for attempt in reversed(run.attempts()) if not Sources(attempt).continues)
        start = 0 if job.continues else next(clean)
        identity = _digest(record.id, record.created, start)
        self._sent_path = folder / f"sent-{_digest(identity, *map(os.environ.get, _DESTINATION))}.json"
        self._sent_before = records.read(self._sent_path, dict[str, int]) or {}  # each name's last step
        self._sent = dict(self._sent_before)
        self._run = wandb.init(
            id=identity,
            resume=None if os.environ.get("WANDB_MODE") == "offline" else "allow",
            project=os.environ.get("WANDB_PROJECT", "runyard"),
            name=f"{record.id} {job.name}",
            group=f"s{record.trial.sweep}" if record.trial else None,
            notes=job.description or None,
            tags=job.tags or None,
            config=job.config,
            dir=run.path,
            # These would describe this process, not the job.
            settings=wandb.Settings(
                console="off", disable_git=True, x_disable_meta=True, x_disable_stats=True, silent=True
            ),
        )
        # W&B's own step drops a row that comes after a later one, as a slow evaluation's may.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Values, time: float) -> None:
        if new := {name: value for name, value in values.items() if self._is_new(name, step)}:
            self._run.log({"step": step, "_timestamp": time, **new})

    def show(self, sample: Sample) -> None:
        if not self._is_new(name := f"samples/{sample.name}", sample.step):
            return
        text = "" if sample.is_picture else sample.path.read_text(encoding="utf-8", errors="replace")
        media = (
            wandb.Image(str(sample.path))
            if sample.is_picture
            else wandb.Html(f"<pre>{html.escape(text)}</pre>", data_is_not_path=True)
        )
        self._run.log({"step": sample.step, name: media})

    def flush(self) -> None:
        """W&B's own process sends in the background."""

    def close(self, failed: bool) -> str:
        place = os.path.dirname(self._run.dir) if self._run.offline else str(self._run.url)
        self._run.finish(exit_code=int(failed))
        with contextlib.suppress(OSError):  # at worst, the same rows are sent again
            records.write(self._sent_path, self._sent)
        return place

    def _is_new(self, name: str, step: int) -> bool:
        self._sent[name] = max(step, self._sent.get(name, step))
        return name not in self._sent_before or step > self._sent_before[name]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
