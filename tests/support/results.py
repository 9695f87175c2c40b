"""Homes whose runs are written directly, and the command line run in this process."""

import json

from click.testing import CliRunner

from runyard.cli.main import runyard
from runyard.spec.job import Job
from runyard.store import records
from runyard.store.home import Home
from runyard.store.metrics import MetricsWriter, last_values
from runyard.store.records import Outcome, Request, RunRecord, Trial
from runyard.store.run import Attempt, Run
from runyard.store.sweeps import SweepRecord


class Lab:
    def __init__(self, folder):
        self.home = Home(folder / "home")
        self.home.create()

    def add(self, config, rows, *, status="done", trial=None, seconds=1.0, **job):
        """An ended run. Rows without a step get 1, 2 and so on. Returns its attempt."""
        (number,) = self.home.reserve_runs(1)
        job = Job(**{"name": "job", "directory": "/", "command": ["train"], "config": config, **job})
        attempt = Attempt(Run(self.home.path / str(number)), 1)
        attempt.path.mkdir(parents=True)
        record = RunRecord(id=number, created=1.0, job=job, trial=trial)
        (attempt.run.path / "run.json").write_bytes(records.encode(record))
        (attempt.path / "request.json").write_bytes(
            records.encode(Request(job=job, submitted=1, launcher=""))
        )
        self.end(attempt, rows, status=status, seconds=seconds)
        return attempt

    def end(self, attempt, rows, *, status="done", seconds=1.0):
        with MetricsWriter(attempt) as writer:
            writer.write_rows([{"step": step, **row} for step, row in enumerate(rows, start=1)])
        code = int(status == "failed")
        outcome = Outcome(
            status=status,
            exit_code=code,
            failure="",
            time=2,
            seconds=seconds,
            metrics=last_values(attempt.run),
        )
        attempt.outcome_path.write_bytes(records.encode(outcome))

    def sweep(self, trials, **rules):
        """Each trial is a config, its rows, and perhaps a status."""
        sweep, runs = self.home.create_sweep(), []
        for slot, (config, rows, *status) in enumerate(trials):
            trial = Trial(sweep=sweep.number, slot=slot, values=config)
            runs.append(self.add(config, rows, status=status[0] if status else "done", trial=trial).run.id)
        rules = {"name": "job", "created": 1, "method": "grid", "goal": None, "blueprint": {}, **rules}
        sweep.publish(SweepRecord(keys=list(trials[0][0]), runs=runs, **rules))
        return sweep

    def __call__(self, *words):
        """A refusal is raised as a `UserError`."""
        environment = {"RUNYARD_HOME": str(self.home.path)}
        result = CliRunner().invoke(runyard, list(map(str, words)), env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    def json(self, *words):
        return json.loads(self(*words, "--json").stdout)

    def cells(self, *words):
        """Of `table`'s Markdown, with its header."""
        lines = [line for line in self("table", *words).stdout.splitlines() if line.startswith("|")]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in [lines[0], *lines[2:]]]

    def ranking(self, *words):
        """A sweep's heading, and each row's words."""
        heading, _, *rows = self("show", *words).stdout.strip().splitlines()
        return heading, [row.split() for row in rows]
