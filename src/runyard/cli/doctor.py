"""`doctor`: checks this machine, or some nodes of a target."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from runyard.base.errors import UserError
from runyard.base.units import count, format_size
from runyard.cli.output import format_table, json_option, print_json, visible
from runyard.cli.targets import on_option, target_named

if TYPE_CHECKING:
    from runyard.launch.host.survey import Survey
    from runyard.spec.target import Target
    from runyard.store.home import Home
    from runyard.store.run import Run

_JOB = {
    "name": "doctor",
    "tags": ["doctor"],
    "command": 'exec "$RUNYARD_PYTHON" -P -m runyard.worker.survey',
    "resources": {"processes": 1, "time": "5m"},
    "hang_timeout": "2m",
}


@click.command()
@click.argument("words", metavar="[KEY=VALUE]...", nargs=-1)
@on_option("local")
@json_option
def doctor(words: tuple[str, ...], on: str | None, as_json: bool) -> int:
    """Report devices, precision, interfaces, disk and shared memory, and check the links between nodes.

    With --on or with resources, it runs a short job, which also measures the bandwidth between ranks.
    On a cluster it takes two nodes, unless resources.nodes says otherwise.

    \b
      runyard doctor
      runyard doctor resources.gpus=4
      runyard doctor --on slurm resources.nodes=4 resources.gpus=8
    """
    from runyard.cli.why import format_diagnosis
    from runyard.diagnose import Diagnosis, diagnose_run
    from runyard.diagnose.findings import finding
    from runyard.launch.host.survey import Survey
    from runyard.launch.job.worker import call_worker
    from runyard.store import records
    from runyard.store.home import Home

    if strange := [word for word in words if not word.startswith(("resources.", "env.")) or "=" not in word]:
        raise UserError(f"doctor takes resources.KEY=VALUE and env.NAME=VALUE, not '{strange[0]}'.")
    home, target, diagnosis = Home.find(), target_named(on or "local"), Diagnosis("")
    if target.is_local and not words:
        surveys = [msgspec.convert(call_worker("survey", {"home": str(home.path)}), Survey)]
    else:
        run = _run_survey(words, target, home)
        nodes = range(run.record().job.resources.nodes)
        found = (records.read(run.output_dir / f"node-{node}.json", Survey) for node in nodes)
        surveys, diagnosis = list(filter(None, found)), diagnose_run(run)
    if faults := [
        finding(cause, [f"on {one.host}"], remedy) for one in surveys for cause, remedy in one.faults.items()
    ]:
        diagnosis = Diagnosis("", faults)
    if as_json:
        print_json({"nodes": surveys, "findings": diagnosis.findings})
    else:
        warnings = [f"warning: {survey.host}: {text}" for survey in surveys for text in survey.warnings]
        ending = format_diagnosis(diagnosis) if diagnosis.findings else "No fault found."
        print("\n\n".join([*map(_format, surveys), "\n".join([*warnings, ending])]))
    return int(bool(diagnosis.findings))


def _run_survey(words: tuple[str, ...], target: "Target", home: "Home") -> "Run":
    from runyard.cli.foreground import carry_out
    from runyard.launch.job.own_recipe import own_recipe_jobs
    from runyard.launch.ssh.manage import bring_home
    from runyard.launch.ssh.submit import start
    from runyard.launch.submit.run import pending_in_order, submit
    from runyard.launch.submit.submission import Submission
    from runyard.plan.planner import Invocation, make_plan
    from runyard.spec.secrets import Secrets

    gpus = dict(word.split("=", 1) for word in words).get("resources.gpus", "")
    defaults = [f"resources.processes={gpus}"] if gpus.isdecimal() and int(gpus) else []
    defaults += [] if target.backend == "local" else ["resources.nodes=2"]
    home.create()
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "doctor.json")).write_text(json.dumps({**_JOB, "directory": str(home.path)}))
        invocation = Invocation(spec=str(file), overrides=[*defaults, *words])
        plan = make_plan(invocation, own_recipe_jobs(Secrets()))
        submission = Submission(home, plan.secrets, target)
        if target.is_remote:
            start(submission, plan, again=True, in_place=True)
        else:
            submit(submission, pending_in_order(submission, plan, again=True), in_place=True)
    with contextlib.redirect_stdout(sys.stderr):
        if (code := carry_out(submission, detached=False, as_json=False)) > 1:
            sys.exit(code)  # by a signal
    bring_home([submission.runs[0]])
    return submission.runs[0]


def _format(survey: "Survey") -> str:
    interfaces = [
        f"{one}"
        + (f" at {one.speed} Mbit/s" if one.speed else "")
        + (", chosen" if one.name == survey.chosen_interface else "")
        for one in survey.interfaces
    ]
    rows = [
        ("versions", ", ".join(f"{name} {version}" for name, version in survey.versions.items())),
        ("processor", f"{survey.processor}, {count(survey.cpus, 'CPU')}, {format_size(survey.memory)}"),
        ("GPUs", ", ".join(survey.gpus) or "none"),
        ("precision", survey.precision),
        ("interfaces", "; ".join(interfaces)),
        *(("bandwidth", f"{format_size(rate)}/s {what}") for what, rate in survey.bandwidth.items()),
        *(
            (name, f"{format_size(one.free)} free in {one.path} ({one.kind})")
            for name, one in survey.spaces.items()
        ),
    ]
    return f"{visible(survey.host)}\n" + format_table(None, [list(map(visible, row)) for row in rows], "  ")
