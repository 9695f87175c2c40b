"""Scripts for sbatch, from their headers to what runyard would ask of Slurm."""

import re
from pathlib import Path

import pytest

from runyard.base.errors import UserError
from runyard.launch.job.srun import split
from runyard.launch.slurm import script
from runyard.plan.planner import Invocation, make_plan
from runyard.spec.job import Resources
from runyard.spec.target import SlurmSettings, Target
from runyard.spec.template import command_of, env_of
from runyard.store.tickets import Ticket

RUNYARDS_OWN = {"job-name", "chdir", "output", "open-mode", "export", "no-requeue"}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs").mkdir()

    def make(header, *overrides, first="#!/bin/bash", body="srun python train.py\n", **more):
        lines = [f"#SBATCH {line}" for line in header.split("; ")]
        Path("jobs/job.sbatch").write_text("\n".join([first, *lines, body]))
        return make_plan(Invocation("jobs/job.sbatch", overrides=overrides, **more), None)

    return make


def request(job, **settings):
    target = Target(backend="slurm", gpu_type=settings.pop("gpu_type", None), slurm=SlurmSettings(**settings))
    (order,) = script.orders_for(script.Family("job", [script.Member(1, job)]), target, 10)
    options = script.options_for(order, target, Ticket(Path("/home"), 1))
    return " ".join(
        sorted(
            f"{name}={value}" if value else name
            for name, value in options.items()
            if name not in RUNYARDS_OWN
        )
    )


def test_a_header_becomes_resources_options_and_a_sweep(plan, tmp_path):
    header = "-J big; -N2 --tasks-per-node 4  # two nodes; --gres=gpu:a100:4; -c 8; --mem=64gb"
    header += "; -t 1-12; --part=gpu"
    made = plan(f"{header}; --array=1-7:3%2; -o %j.out; --export=ALL,MODE=fast", command=["{task}"])
    first = made.jobs[0]
    assert first.resources == Resources(
        nodes=2, gpus=4, cpus=32, processes=4, memory=64 << 30, time=36 * 3600, launcher="srun"
    )
    assert request(first) == (
        "cpus-per-task=8 gres=gpu:a100:4 mem=65536M nodes=2 ntasks-per-node=4 partition=gpu time=2160"
    )
    assert [job.name for job in made.jobs] == ["big-task=1", "big-task=4", "big-task=7"]
    assert made.groups[0].blueprint.file.sweep.parallel == 2
    array = {"ID": "4", "COUNT": "3", "MIN": "1", "MAX": "7", "STEP": "3"}
    assert env_of(made.jobs[1]) == {"MODE": "fast", **{f"SLURM_ARRAY_TASK_{k}": v for k, v in array.items()}}
    assert (first.directory, command_of(first)) == (str(tmp_path), ["bash", "./jobs/job.sbatch", "{task}"])
    assert made.notes == [
        "jobs/job.sbatch:10: --output=%j.out has no effect: `runyard logs` shows what the job prints."
    ]


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("30", 30), ("5:30", 6), ("2:00:00", 120), ("1-2", 1560), ("0-1:05", 65), ("2-00:00:01", 2881)],
)
def test_times_are_read_in_slurms_units(plan, time, minutes):
    assert plan(f"--time {time}").jobs[0].resources.time == minutes * 60


@pytest.mark.parametrize(
    ("header", "overrides", "target", "wanted"),
    [
        ("--gpus=v100:4; -N 2", [], {}, "gpus=v100:4 nodes=2"),
        ("-n 3; -N 2; --gpus-per-task=1", [], {}, "gpus-per-task=1 nodes=2 ntasks=3"),
        ("-n 8; --ntasks-per-node=4", [], {}, "nodes=2 ntasks-per-node=4 ntasks=8"),
        (
            "--mem=0; -t unlimited; --exclusive",
            [],
            {"memory": 1 << 30},
            "exclusive mem=0 nodes=1 time=unlimited",
        ),
        ("--gres=gpu:a100:4,disk:9", ["resources.gpus=1"], {}, "gres=gpu:a100:1,disk:9 nodes=1"),
        ("--gres=gpu; --cpus-per-gpu=4", ["resources.gpus=0"], {}, "nodes=1"),
        ("-N 4; -n 8", ["resources.nodes=1"], {}, "nodes=1 ntasks-per-node=2"),
        ("--mail-type=begin; --mail-type=end", [], {}, "mail-type=begin,end nodes=1"),
        ("--mem-per-cpu=2G", ["resources.memory=1G"], {}, "mem=1024M nodes=1"),
        (
            "-p a; -A lab; -G 1",
            [],
            {"partition": "b", "gpu_type": "t4"},
            "account=lab gres=gpu:t4:1 nodes=1 partition=b",
        ),
    ],
)
def test_a_header_is_passed_on_unless_an_override_or_the_target_differs(
    plan, header, overrides, target, wanted
):
    assert request(plan(header, *overrides).jobs[0], **target) == wanted


@pytest.mark.parametrize(
    ("resources", "sbatch", "wanted"),
    [
        ({"gpus": 4}, [], "gres=gpu:4"),
        ({"gpus": 4, "processes": 4}, [], "gres=gpu:4"),
        ({"gpus": 2}, ["--cpus-per-gpu 3", "--mem-per-gpu=1G"], "cpus-per-gpu=3 gres=gpu:2 mem-per-gpu=1G"),
        ({"gpus": 2, "cpus": 5}, ["--cpus-per-gpu=3"], "cpus-per-task=5 gres=gpu:2"),
        ({}, ["--cpus-per-gpu=3", "--mem-per-gpu=1G"], "cpus-per-task=1"),
        ({}, ["--exclusive"], "exclusive"),
        ({"gpus": 1}, ["--gres=disk:9"], "gres=gpu:1,disk:9"),
    ],
)
def test_the_sites_defaults_and_a_targets_options_hold_for_any_job(plan, resources, sbatch, wanted):
    job = plan("-N 1").jobs[0].but(resources=Resources(**resources))
    assert request(job, sbatch=sbatch) == f"{wanted} nodes=1 ntasks-per-node={resources.get('processes', 1)}"


def test_lines_that_sbatch_would_skip_are_listed(plan):
    made = plan("-c 2", first="#!/bin/bash -l", body="##SBATCH -c 3\n #SBATCH -c 4\ntrue\n#SBATCH -c 5\n")
    assert made.jobs[0].resources.cpus == 2
    assert made.jobs[0].command[:2] == ["bash", "-l"]
    assert [note.split(":")[1] for note in made.notes] == ["4", "6"]


def test_a_recipe_in_the_programs_place_keeps_the_header(plan):
    body = "python train.py --text_len 128\n"
    job = plan("--gres=gpu:2; -t 30; -p gpu; -n 1", body=body, recipe="gpt2").jobs[0]
    assert (job.recipe, job.resources.gpus, job.resources.time, job.resources.launcher) == (
        "gpt2",
        2,
        1800,
        None,
    )
    assert "--partition=gpu" in job.sbatch


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("--time=4h", ":2: --time=4h: the value must be a time such as"),
        ("--mem=1.5G", ":2: --mem=1.5G: the value must be a whole number of megabytes"),
        ("-N 1; --nodes=$N", ":3: --nodes='$N': the value must be a whole number"),
        ("--array=0-999999999", "at most 100,000 trials"),
        ("--array=5-1", "the value must list indexes"),
        ("--partition", ":2: --partition needs a value"),
        ("--mem = 4G", ":2: '4G' is not an option"),
        ("-J 'open", ":2: No closing quotation"),
        ("-N 1; hetjob", ":3: runyard does not run heterogeneous jobs"),
    ],
)
def test_a_wrong_header_is_refused_with_its_line(plan, header, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan(header)


@pytest.mark.parametrize(
    "options", ["", "-ul -n2", "-K -N 1 --mem 4G", "--exclusive -w node1", "--wait 60 --unbuf", "-lc 2 --"]
)
def test_the_command_of_an_srun_is_told_from_its_options(options):
    assert split([*options.split(), "python", "-u", "x.py"])[1] == ["python", "-u", "x.py"]
