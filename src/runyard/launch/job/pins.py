"""Which of earlier runs' starting weights and validation data a fork, or a trial added to a sweep, keeps."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from runyard.spec.job import Job
from runyard.spec.values import Tree, assign, flatten, has_key, lookup, plain
from runyard.store.pins import Pins
from runyard.store.records import RunRecord
from runyard.store.run import Run

_SPLIT = "data.valid_from"


def _split_of(job: Job) -> object:
    return lookup(job.config, _SPLIT) if job.recipe and has_key(job.config, _SPLIT) else None


@dataclass(frozen=True)
class PinnedRuns:
    runs: Sequence[tuple[RunRecord, Pins]] = ()
    renewed: Collection[str] = ()  # settings that the user has just given, which mean today's weights

    @classmethod
    def of(cls, runs: Sequence[Run], renewed: Collection[str] = ()) -> "PinnedRuns":
        return cls([(run.record(), Pins.of(run)) for run in runs], renewed)

    def hold(self, job: Job, trial: Tree) -> tuple[Job, Pins]:
        """The pins that hold for a job with these swept values, and the job with the settings behind them."""
        held = Pins()
        typed = [lookup(job.config, key) for key in self.renewed if has_key(job.config, key)]
        for record, pins in self.runs:
            held.revisions |= {name: commit for name, commit in pins.revisions.items() if name not in typed}
            is_chosen = _SPLIT in {*self.renewed, *flatten(trial)} or _split_of(job) != "auto"
            if not is_chosen and _split_of(record.job) == "end":
                job = job.but(config=assign(job.config, _SPLIT, "end"))  # its release's default, maybe
            theirs = (record.trial and record.trial.values) or {}
            for key in pins.weights.keys() - held.weights.keys() - set(self.renewed):
                if has_key(job.config, key) and (key not in trial or plain(trial[key]) == theirs.get(key)):
                    # `last`, or a name, may by now be another run.
                    job = job.but(config=assign(job.config, key, lookup(record.job.config, key)))
                    held.weights[key], held.run = pins.weights[key], record.id
                    if key in pins.checkpoints:
                        held.checkpoints[key] = pins.checkpoints[key]
        return job, held
