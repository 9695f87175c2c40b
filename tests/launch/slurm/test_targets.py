"""Targets, the scripts made from them, and what status makes of Slurm's news. No Slurm is called."""

import os
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.base.errors import UserError
from runyard.base.processes import ProcessId
from runyard.data.remote import fetched_folder
from runyard.launch.backend.cancel import request_cancel
from runyard.launch.slurm import commands, poll, script
from runyard.spec.job import Job, Resources, Resume
from runyard.spec.target import SlurmSettings, Target
from runyard.spec.target_file import find_target
from runyard.store import records, tickets
from runyard.store.home import Home
from runyard.store.records import Outcome, Request, RunRecord, Start
from runyard.store.status import release, state_of

SLURM = Target(name="slurm", backend="slurm")
JOB = Job(name="job", directory="/", command=["true"])


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The user's runyard.yaml and the project's, from a folder inside the project."""
    user, project = tmp_path / "config/runyard/runyard.yaml", tmp_path / "project/runyard.yaml"
    user.parent.mkdir(parents=True)
    (project.parent / "deeper").mkdir(parents=True)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.chdir(project.parent / "deeper")
    return user, project


def test_the_projects_settings_win_over_the_users_key_by_key(files):
    user, project = files
    user.write_text("targets:\n  big: {backend: slurm, account: 0042, partition: mine, memory: 2G}")
    project.write_text(
        "targets:\n  big: {partition: a100, time: 1-12:00, python: env/bin/python, setup: module load cuda,\n"
        "    mounts: {/data: sets/vqa:ro, /scratch: /fast}}"
    )
    assert find_target("big") == Target(
        name="big",
        backend="slurm",
        slurm=SlurmSettings(account="0042", partition="a100", memory=2 << 30, time=36 * 3600),
        python=f"{project.parent}/env/bin/python",
        setup=["module load cuda"],
        mounts={"/data": f"{project.parent}/sets/vqa:ro", "/scratch": "/fast"},
    )
    assert find_target("slurm") == SLURM
    with pytest.raises(UserError, match=r"no target 'bug'\. Did you mean 'big'"):
        find_target("bug")


def test_a_job_file_named_like_the_targets_file_is_left_alone(files):
    files[1].write_text("command: echo hello")
    assert find_target("local") == Target()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("partiton: a", ":4: unknown key 'partiton'. Did you mean 'partition'?"),
        ("address: http://head:8265", ":4: address: http://head:8265 has no meaning on the slurm backend"),
        ("container: singularity", ":4: container should be 'apptainer'"),
        ("time: soon", ":4: time: 'soon' is not a duration"),
        ("memory: 16", ":4: memory: 16 needs a unit"),
        ('qos: "a\\n#SBATCH --exclusive"', ":4: qos: 'a\\n#SBATCH --exclusive' is not one line"),
        ("sbatch: [exclusive]", ":4: each entry of sbatch must be an option"),
        ("runs_at_once: 2", ":4: runs_at_once is more than runs_per_job"),
        ("setup: [export HF_TOKEN=made-up-1b7c93d2]", ":4: setup seems to hold the secret HF_TOKEN"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_line(files, settings, message):
    files[1].write_text(f"targets:\n  big:\n    backend: slurm\n    {settings}\n")
    with pytest.raises(UserError, match=re.escape(f"runyard.yaml{message}")) as caught:
        find_target("big")
    assert "1b7c93d2" not in str(caught.value)


@pytest.mark.slow
def test_without_slurm_plan_prints_the_script_and_run_makes_no_run(runyard):
    runyard.write("data/file", "")
    runyard.write(
        "runyard.yaml",
        """
        targets:
          big: {backend: slurm, partition: a100, account: lab, qos: long, gpu_type: h100, time: 4h,
                python: python3, setup: [module load cuda], sbatch: [--exclusive], mounts: {/data: data}}
          clash: {backend: slurm, sbatch: [-t 10]}
        """,
    )
    runyard.write("job.yaml", "{command: ls /data, resume: true, resources: {nodes: 2, gpus: 4, cpus: 8}}")
    nothing = {"PATH": str(runyard.project)}
    planned = runyard("plan", "job.yaml", "--on", "big", env=nothing)
    ticket = runyard.home / "tickets/1"
    assert f"/data = {runyard.project}/data" in planned.stdout
    assert planned.stdout.partition("#!/bin/bash\n")[2].replace("#SBATCH ", "").splitlines() == [
        *f"--job-name=job --chdir={ticket} --output={ticket}/output-0.txt --open-mode=append".split(),
        *"--export=ALL --time=240 --signal=B:USR1@120 --requeue --nodes=2 --ntasks-per-node=1".split(),
        *"--cpus-per-task=8 --gres=gpu:h100:4 --partition=a100 --account=lab --qos=long --exclusive".split(),
        "trap '' USR1",
        "set -e",
        "module load cuda",
        f"exec python3 -P -m runyard.launch.slurm.allocation {ticket}",
    ]
    assert "sbatch is not on the PATH" in planned.stderr
    assert "sbatch is not on the PATH" in runyard.refuses("run", "job.yaml", "--on", "big", env=nothing)
    assert "use resources.time" in runyard.refuses("run", "job.yaml", "--on", "clash", env=nothing)


@given(st.integers(1, 100_000))
def test_a_warning_leaves_a_job_of_any_length_time_to_work(limit):
    job = JOB.but(resume=Resume(), resources=Resources(time=limit))
    (order,) = script.orders_for(script.Family("job", [script.Member(1, job)]), SLURM, 10)
    options = script.options_for(order, SLURM, tickets.Ticket(Home.find().path, 1))
    assert int(options["time"]) * 60 >= limit
    if "signal" in options:  # which Slurm may send a minute early
        assert limit - int(options["signal"].partition("@")[2]) - 60 >= limit / 4


@given(*(st.integers(1, most) for most in (60, 12, 5, 5, 30)))
def test_every_run_is_ordered_once_within_the_array_limit_and_parallel(
    runs, size, per_job, at_once, parallel
):
    target = Target(
        backend="slurm", slurm=SlurmSettings(runs_per_job=per_job, runs_at_once=min(at_once, per_job))
    )
    members = [script.Member(run, JOB.but(resources=Resources(cpus=1 + run % 2))) for run in range(runs)]
    orders = script.orders_for(script.Family("sweep", members, parallel), target, size)
    assert sorted(run for order in orders for slot in order.slots for run in slot) == list(range(runs))
    assert max(len(order.slots) for order in orders) <= size
    widest = {}  # of each chain of arrays, in which one runs at a time
    for order in orders:
        first = order
        while first.follows is not None:
            first = first.follows
        width = (order.throttle or len(order.slots)) * order.at_once
        widest[id(first)] = max(widest.get(id(first), 0), width)
    assert sum(widest.values()) <= parallel


def test_an_offline_job_takes_the_folder_that_submission_fetched(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path))
    for offline, newest, taken in (("0", "old", "old"), ("0", "new", "new"), ("1", "newer", "new")):
        monkeypatch.setenv("RUNYARD_OFFLINE", offline)
        (folder := tmp_path / newest).mkdir()
        assert fetched_folder("gs://bucket/model", lambda folder=folder: folder) == tmp_path / taken


def test_only_slurms_word_ends_a_run_whose_heartbeat_is_old(tmp_path):
    home, token = Home(tmp_path), os.urandom(4).hex()
    request = Request(job=JOB, submitted=0, launcher=token, target=SLURM)
    attempt = home.create_run(RunRecord(id=1, created=0, job=JOB), request)
    record = tickets.TicketRecord(launcher=token, target=SLURM, slots=[[1]], user=0, created=0)
    (ticket,) = tickets.publish(tmp_path, {home.reserve_tickets(1)[0]: record})

    def status_after(phase):
        records.write(ticket.path / "poll.json", tickets.Poll(jobs={0: tickets.Sighting(phase=phase)}))
        return state_of(attempt.run).status

    assert state_of(attempt.run).status == "queued"
    attempt.claim_start(Start(supervisor=ProcessId("elsewhere", 1, 0.0), time=time.time()))
    assert [status_after(phase) for phase in ("pending", "completed", "failed")] == ["running"] * 2 + ["lost"]
    os.utime(attempt.path / "start.json", (0, 0))
    assert [status_after(phase) for phase in ("completed", "running", "pending")] == [
        "lost",
        "running",
        "queued",
    ]
    attempt.write_outcome(Outcome(status="interrupted", time=0))
    assert [status_after(phase) for phase in ("cancelled", "running")] == ["interrupted", "running"]
    assert not request_cancel(attempt.run) and state_of(attempt.run).status == "cancelled"
    attempt.write_outcome(Outcome(status="interrupted", time=0))
    release(attempt)
    assert state_of(attempt.run).status == "interrupted"


@pytest.fixture
def pending(tmp_path, monkeypatch):
    """A home with one submitted run, and the lines that squeue answers with."""
    home, token, lines = Home(tmp_path), os.urandom(4).hex(), []
    request = Request(job=JOB, submitted=0, launcher=token, target=SLURM)
    home.create_run(RunRecord(id=1, created=0, job=JOB), request)
    record = tickets.TicketRecord(launcher=token, target=SLURM, slots=[[1]], user=os.getuid(), created=0)
    (ticket,) = tickets.publish(tmp_path, {home.reserve_tickets(1)[0]: record})
    ticket.claim_job_id("7")
    monkeypatch.setattr(poll.shutil, "which", lambda name: name)
    monkeypatch.setattr(commands, "_call", lambda words: lines.pop(0) if words[0] == "squeue" else "")
    return home, lines


@pytest.mark.parametrize("lead", [1, -20])
def test_squeue_is_asked_once_an_interval_whatever_the_file_servers_clock(pending, monkeypatch, lead):
    home, lines = pending
    lines += ["7|N/A|PENDING|Priority|/|"] * 3
    monkeypatch.setattr(time, "time", lambda true=time.time: true() - lead)
    for _ in range(3):
        poll.poll(home)
    assert len(lines) == 2


def test_a_request_that_no_node_can_meet_is_not_blamed_on_the_home(pending):
    home, lines = pending
    lines.append("7|N/A|FAILED|BadConstraints|/|")
    poll.poll(home)
    assert state_of(home.run("1")).reason == (
        "Slurm job 7 is FAILED (BadConstraints), and did not start it: "
        "no node of the partition has the resources or features that it asks for"
    )
