"""Runs of several ranks through the command line, with real kills and signals."""

import random
import signal

import psutil
import pytest
import torch
from recipes.umt import test_commands, toy
from train.engine.test_failures import wait_for_step
from train.training import ending, steps_saved, stored, tiny_job, untimed, weights_of

from runyard.train.weights.files import read_tensors

from support import wait_until

pytestmark = pytest.mark.slow


def ranks_of(runyard, attempt, count):
    ending = ["train", str(runyard.home / "1" / f"attempt-{attempt}")]

    def find():
        found = [
            each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[-2:] == ending
        ]
        return len(found) == count and sorted(found, key=lambda process: process.environ()["RANK"])

    return wait_until(find)


def test_a_rank_killed_at_a_random_moment_is_retried_to_the_same_bits(runyard):
    settings = {"train.steps": 40, "train.checkpoint_every": 3, "train.eval_every": 10, "train.log_every": 1}
    job = tiny_job(runyard, {**settings, "parallel.data": 2, "parallel.shard": True})
    launcher = runyard.start("run", job, "retries=1")
    chooser = random.Random(0)  # of the rank and the step; timing decides the moment within it
    victim = chooser.choice(ranks_of(runyard, 1, 2))
    wait_for_step(runyard, 1, chooser.randrange(4, 15))
    wait_until(lambda: steps_saved(stored(runyard, 1)), interval=0.005)
    victim.kill()
    assert launcher.wait() == 0, launcher.stdout.read()
    assert [attempt.outcome().status for attempt in stored(runyard, 1).attempts()] == ["failed", "done"]
    assert stored(runyard, 1).latest().training().start_step > 0
    runyard("fork", 1)
    assert ending(stored(runyard, 1)) == ending(stored(runyard, 2))

    # What the ranks wrote in parts serves as any checkpoint does.
    runyard("export", 1, "exported")
    exported = dict(read_tensors([runyard.project / "exported/model.safetensors"]))
    assert torch.equal(
        exported["transformer.wte.weight"], weights_of(stored(runyard, 1))["embed.tokens.weight"]
    )
    assert runyard.json("eval", 1)["valid/loss"] == pytest.approx(
        untimed(stored(runyard, 1))[-1]["valid/loss"]
    )


def test_a_run_stopped_on_two_ranks_continues_on_one_and_on_three(runyard):
    steady = {"model.dropout": 0, "train.precision": "fp32", "optim.epsilon": 1e-4, "train.log_every": 1}
    job = tiny_job(runyard, {**steady, "train.steps": 60, "optim.schedule_steps": 70})
    launcher = runyard.start("run", job, "resources.processes=2")
    wait_for_step(runyard, 1, 2)
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait() == 128 + signal.SIGTERM
    assert runyard.statuses() == ["interrupted"]
    runyard("resume", 1, "parallel.data=1")
    runyard("resume", 1, "resources.processes=3", "train.steps=66")
    trainings = [attempt.training() for attempt in stored(runyard, 1).attempts()]
    assert [each.choices["layout"] for each in trainings] == ["2 replicas", "one process", "3 replicas"]
    assert 2 <= trainings[1].start_step < trainings[2].start_step == 60
    runyard("run", job, "train.steps=66")
    moved, alone = stored(runyard, 1), stored(runyard, 2)
    losses = [[row["train/loss"] for row in untimed(run)] for run in (moved, alone)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    torch.testing.assert_close(weights_of(moved), weights_of(alone), rtol=0, atol=1e-4)


def test_umts_own_command_line_trains_on_two_machines(on_slurm):
    test_commands.write_originals_files(on_slurm.project)
    flags = [*toy.README, *toy.ONE_LAYER, *test_commands.TINY, "--max_epoch", "1"]
    on_slurm("run", "--on", "slurm", "--recipe", "umt", "resources.nodes=2", "resources.cpus=1", "--", *flags)
    attempt = stored(on_slurm, 1).latest()
    assert attempt.training().choices["layout"] == "2 replicas"
    assert "Rank 1 of 2" in attempt.log_of(1).read_text()
    assert [row["step"] for row in untimed(attempt.run) if "valid/bleu" in row] == [2]


def test_a_refused_layout_makes_no_run(runyard):
    assert "parallel.stages=[1,0]" in runyard.refuses("run", tiny_job(runyard), "parallel.stages=[2,2]")
