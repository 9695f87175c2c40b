"""Ways to steer and watch the test cluster's Slurm."""

import json
import shutil
import textwrap

from support import wait_until


def target(runyard, **settings):
    runyard.write("runyard.yaml", json.dumps({"targets": {"slurm": {"poll_interval": 0.5, **settings}}}))


def wrap(runyard, program, script='"$real" "$@"'):
    """Put a shell script in the program's place. Returns a function that lists its calls."""
    folder = runyard.home.parent / "wrappers"
    folder.mkdir(exist_ok=True)
    calls = folder / f"{program}.calls"
    calls.write_text("")
    head = f'#!/bin/sh\nreal={shutil.which(program)}\necho "$*" >> {calls}\ncalls=$(wc -l < {calls})\n'
    (folder / program).write_text(head + textwrap.dedent(script) + "\n")
    (folder / program).chmod(0o755)
    if not runyard.env["PATH"].startswith(str(folder)):
        runyard.env["PATH"] = f"{folder}:{runyard.env['PATH']}"
    return lambda: calls.read_text().splitlines()


def slurm(runyard, *words):
    return runyard.cluster.run("login", *words).stdout.strip()


def wait_for_an_empty_queue(runyard):
    wait_until(lambda: not slurm(runyard, "squeue", "--noheader"), interval=0.2)


def job_of(runyard, ticket=1):
    return json.loads((runyard.home / f"tickets/{ticket}/job.json").read_text())


def attempts(runyard, run):
    return [(one["status"], one["reason"]) for one in runyard.json("show", run)["attempts"]]
