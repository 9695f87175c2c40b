"""`doctor`: checks this machine, or some nodes of a target."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from runyard.base.errors import UserError
from runyard.base.units import count, format_size
from runyard.cli.output import format_table, json_option, print_json, visible

if TYPE_CHECKING:
    from runyard.launch.survey import Survey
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
@click.option("--on", "target", default="local", metavar="TARGET", help="Check two nodes of this target.")
@json_option
def doctor(words: tuple[str, ...], target: str, as_json: bool) -> int:
    """Report devices, precision, interfaces, disk and shared memory, and check the links between nodes.

    With --on or with resources, it runs a short job, which also measures the bandwidth between ranks.

    \b
      runyard doctor
      runyard doctor resources.gpus=4
      runyard doctor --on slurm resources.nodes=4 resources.gpus=8
    """
    from runyard.cli.why import _format as format_diagnosis
    from runyard.diagnose import Diagnosis, diagnose_run
    from runyard.launch.survey import Survey
    from runyard.launch.worker_calls import call_worker
    from runyard.store import records
    from runyard.store.home import Home

    if strange := [word for word in words if not word.startswith(("resources.", "env.")) or "=" not in word]:
        raise UserError(f"doctor takes resources.KEY=VALUE and env.NAME=VALUE, not '{strange[0]}'.")
    home, diagnosis = Home.find(), Diagnosis("")
    if target == "local" and not words:
        surveys = [msgspec.convert(call_worker("survey", {"home": str(home.path)}), Survey)]
    elif isinstance(run := _run_survey(words, target), int):
        return run
    else:
        nodes = range(run.record().job.resources.nodes)
        found = (records.read(run.output_dir / f"node-{node}.json", Survey) for node in nodes)
        surveys, diagnosis = list(filter(None, found)), diagnose_run(run)
    if as_json:
        print_json({"nodes": surveys, "findings": diagnosis.findings})
    else:
        warnings = [f"warning: {survey.host}: {text}" for survey in surveys for text in survey.warnings]
        ending = format_diagnosis(diagnosis) if diagnosis.findings else "No fault found."
        print("\n\n".join([*map(_format, surveys), "\n".join([*warnings, ending])]))
    return int(bool(diagnosis.findings))


def _run_survey(words: tuple[str, ...], target: str) -> "Run | int":
    """The run, once it has ended; or the exit code of a submission that made none."""
    from runyard.store.run import Run

    gpus = dict(word.split("=", 1) for word in words).get("resources.gpus", "")
    defaults = [f"resources.processes={gpus}"] if gpus.isdecimal() and int(gpus) else []
    defaults += ["resources.nodes=2"] if target != "local" else []
    with tempfile.TemporaryDirectory() as scratch:  # an empty project, so that no code is copied
        (file := Path(scratch, "doctor.json")).write_text(json.dumps(_JOB))
        command = [sys.executable, "-P", "-m", "runyard", "run", file, *defaults, *words, "--on", target]
        result = subprocess.run([*command, "--json"], stdout=subprocess.PIPE)
    runs = json.loads(result.stdout or "[]")
    return Run(runs[0]["path"]) if runs else result.returncode or 1


def _format(survey: "Survey") -> str:
    interfaces = [
        f"{one}{f' {one.speed} Mbit/s' if one.speed else ''}{', chosen' * (one.name == survey.chosen_interface)}"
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
