"""Scripts for sbatch and their own srun, and what sites do differently, on a real Slurm."""

import json
import os

import pytest
from launch.slurm.on_slurm import job_of, slurm, target, wrap

from support import wait_until

pytestmark = pytest.mark.slow

HEADER = "#!/bin/bash\n#SBATCH --ntasks-per-node=2\n#SBATCH --time=5\n"
# Reads data that the record leaves out, and then attacks it.
TASK = """
    task=$SLURM_ARRAY_TASK_ID-$SLURM_PROCID
    echo "$(head -c 4 data/big.bin) $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES" > seen-$task
    [ $SLURM_PROCID = 0 ] || (echo damage >> data/other.bin) 2> /dev/null
    true
"""
SAVING = """
    trap 'sleep 0.5; echo saved > "$RUNYARD_OUTPUT/saved-$SLURM_PROCID"; exit' TERM
    touch "$RUNYARD_OUTPUT/began-$SLURM_PROCID"
    sleep 1000 & wait
"""


def with_data(runyard):
    runyard.write(".gitignore", "data/")
    runyard.write("task.sh", TASK)
    for name in ("big", "other"):
        runyard.write(f"data/{name}.bin", "data" * (3 << 20))
    return lambda: (runyard.project / "data/other.bin").stat().st_size == 12 << 20


def seen(runyard, run):
    files = [file for file in runyard.json("files", run) if file["path"].startswith("seen-")]
    return {file["path"][5:]: open(file["location"]).read().split() for file in files}


def test_an_arrays_tasks_on_two_nodes_find_the_data_and_change_no_original(on_slurm):
    is_whole = with_data(on_slurm)
    header = (
        f"{HEADER}#SBATCH -N 2\n#SBATCH --gpus-per-task=1\n#SBATCH --array=3,7%1\n#SBATCH --comment=mine\n"
    )
    on_slurm.write(
        "jobs/a.sbatch", f"{header}set -e; cd $SLURM_SUBMIT_DIR\nPATH=/usr/bin:/bin\nsrun -l sh task.sh\n"
    )
    on_slurm("run", "jobs/a.sbatch", "--on", "slurm")
    for run, index in ((1, 3), (2, 7)):
        assert seen(on_slurm, run) == {
            f"{index}-{rank}": ["data", f"node{1 + rank // 2}", str(rank % 2)] for rank in range(4)
        }
    assert is_whole() and not list(on_slurm.project.glob("seen-*"))
    assert "Comment=mine" in slurm(on_slurm, "scontrol", "show", "job", job_of(on_slurm))


def test_on_one_node_tasks_are_confined_by_each_means_or_do_not_start(on_slurm):
    is_whole = with_data(on_slurm)
    on_slurm.write("a.sbatch", f"{HEADER}$1 sh task.sh\n")
    for run, means in enumerate(("overlay", "landlock"), start=1):
        on_slurm("run", "a.sbatch", "--on", "slurm", f"env.RUNYARD_ISOLATION={means}", "--", "srun")
        assert [words[0] for words in seen(on_slurm, run).values()] == ["data"] * 2
    words = ["a.sbatch", "--on", "slurm", "env.RUNYARD_ISOLATION=landlock", "--", "/usr/bin/srun"]
    assert "Call srun by its bare name" in on_slurm("run", *words, code=1).stdout
    assert is_whole()


def test_the_same_script_runs_without_slurm(runyard):
    is_whole = with_data(runyard)
    body = 'set -e; [ "$(scontrol show hostnames $SLURM_JOB_NODELIST)" = localhost ]\nsrun -u sh task.sh\n'
    runyard.write("a.sbatch", f"{HEADER}#SBATCH -p gpu -a 5\n{body}")
    assert "Only Slurm takes --ntasks-per-node=2 --partition=gpu" in runyard("run", "a.sbatch").stderr
    assert seen(runyard, 1) == {f"5-{rank}": ["data", "localhost"] for rank in range(2)}
    assert is_whole()


def test_a_cancel_gives_sruns_tasks_on_every_node_time_to_save(on_slurm):
    on_slurm.write("saving.sh", SAVING)
    on_slurm.write("a.sbatch", "#!/bin/bash\n#SBATCH -N 2\nsrun bash saving.sh\n")
    on_slurm("run", "a.sbatch", "--on", "slurm", "--detach")
    output = on_slurm.home / "1/output"
    wait_until(lambda: len(list(output.glob("began-*"))) == 2, interval=0.1)
    on_slurm("cancel", 1)
    assert on_slurm.statuses() == ["cancelled"]
    assert len(list(output.glob("saved-*"))) == 2


def test_a_job_gets_the_sites_cpus_and_is_no_task_of_slurms(on_slurm):
    target(on_slurm, partition="cpus-by-gpu", sbatch=["--mem-per-gpu=200M"], memory="100M")
    command = ["sh", "-c", 'env > "$RUNYARD_OUTPUT/env"']
    on_slurm("run", "--on", "slurm", "resources.gpus=2", "--", *command)
    env = dict(line.partition("=")[::2] for line in (on_slurm.home / "1/output/env").read_text().splitlines())
    wanted = {"OMP_NUM_THREADS": "4", "CUDA_VISIBLE_DEVICES": "0,1", "SLURM_MEM_PER_GPU": "200"}
    assert {name: env.get(name) for name in wanted} == wanted
    assert not env.keys() & {"SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID"}

    failed = on_slurm("run", "--on", "slurm", "resources.gpus=9", "--", "true", code=1)
    assert "write" not in failed.stderr
    assert "BadConstraints" in failed.stderr or "configuration is not available" in failed.stderr


def test_a_step_holds_all_gpus_and_one_that_lacks_some_fails_the_run(on_slurm):
    calls = wrap(on_slurm, "srun", '[ -n "$FEWER" ] && set -- --gres=gpu:1 "$@"; exec "$real" "$@"')
    words = [
        "--on",
        "slurm",
        "resources.nodes=2",
        "resources.gpus=2",
        "--",
        "printenv",
        "CUDA_VISIBLE_DEVICES",
    ]
    assert "0,1" in on_slurm("run", *words).stdout
    assert "--overlap" not in calls()[0]
    on_slurm("run", *words, env={"FEWER": "1"}, code=1)
    assert (
        "it needs 2 GPUs on each node, and Slurm gave it 1"
        in on_slurm.json("show", 2)["attempts"][0]["reason"]
    )


def test_a_job_on_two_nodes_has_a_cpu_for_each_process_and_room_for_its_own_srun(on_slurm):
    shape = ["resources.nodes=2", "resources.gpus=2", "resources.processes=2"]
    command = "[ $RANK != 0 ] || srun -N2 -n2 sh -c 'echo $SLURMD_NODENAME $SLURM_JOB_CPUS_PER_NODE'"
    said = on_slurm("run", "--on", "slurm", *shape, "--", "sh", "-c", command).stdout
    assert sorted(said.splitlines()) == ["node1 2(x2)", "node2 2(x2)"]


def test_a_job_that_squeue_would_not_show_is_not_taken_for_gone(on_slurm):
    """Other clusters need slurmdbd, so wrappers play one, and hide its jobs from those who do not name it."""
    target(on_slurm, partition="closed")
    wrap(on_slurm, "sbatch", 'unset SBATCH_CLUSTERS; echo "$("$real" "$@");far"')
    wrap(on_slurm, "scontrol", '[ "$1" = --clusters=near,far ] || exec "$real" "$@"')
    far = """for word; do shift; [ "$word" = --clusters=far ] && far=1 || set -- "$@" "$word"; done
        [ -z "$far" ] || [ -n "$PRIVATE" ] || exec "$real" "$@" """
    wrap(on_slurm, "squeue", far)
    cancels = wrap(on_slurm, "scancel", far)
    on_slurm("run", "--on", "slurm", "--detach", "--", "true", env={"SBATCH_CLUSTERS": "near,far"})
    ticket = on_slurm.home / "tickets/1/ticket.json"
    record = json.loads(ticket.read_text()) | {"created": 0}
    for user, env in ((os.getuid(), {}), (os.getuid() + 1, {"PRIVATE": "1"})):
        ticket.write_text(json.dumps(record | {"user": user}))
        (on_slurm.home / f"tickets/polled-{os.getuid()}").unlink(missing_ok=True)
        assert [run["status"] for run in on_slurm.json("ls", env=env)] == ["queued"]
    assert "pending" in (on_slurm.home / "tickets/1/poll.json").read_text()
    on_slurm("cancel", 1)
    assert "--clusters=far" in cancels()[0]
