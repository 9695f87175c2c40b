"""Printed text and `metrics.json` in real runs."""

import shlex

import pytest

pytestmark = pytest.mark.slow


def test_a_run_without_metrics_suggests_a_pattern_that_can_be_applied(runyard):
    script = 'for n in 1 2 3; do echo "pass $n ended at 0.$n"; done'
    advice = runyard("run", "--", "sh", "-c", script).stderr
    assert "Run 1 has no metrics" in advice
    runyard(*shlex.split(advice.partition("For this run: runyard ")[2]))
    assert runyard.json("metrics", "1") == [{"step": n, "at": n / 10} for n in (1, 2, 3)]
    assert runyard.json("ls")[0]["metrics"] == {"step": 3, "at": 0.3}


def test_a_pattern_replaces_the_guesses_but_not_the_metrics_file(runyard):
    script = """echo step=4 loss=2 gain=3; echo '{"f1": "0.5"}' > "$RUNYARD_OUTPUT/metrics.json" """
    runyard("run", "--", "sh", "-c", script)
    assert "nothing was changed" in runyard("metrics", "1", "--pattern", r"x(?P<y>\d)", code=2).stderr
    assert runyard.json("metrics", "1") == [{"step": 4, "loss": 2, "gain": 3, "f1": 0.5}]
    pattern = r"step=(?P<step>\d+) loss=(?P<valid__loss>\S+)"
    assert runyard.json("metrics", "1", "--pattern", pattern) == [{"step": 4, "valid/loss": 2, "f1": 0.5}]


def test_a_pattern_says_what_it_replaced_and_can_be_undone(runyard):
    script = """echo step=4 loss=2 gain=3; echo '{"f1": 0.5}' > "$RUNYARD_OUTPUT/metrics.json" """
    runyard("run", "--", "sh", "-c", script)
    assert "nothing was changed" in runyard("metrics", "1", "--reset-pattern").stderr
    said = runyard("metrics", "1", "--pattern", r"gain=(?P<loss>\d)").stderr
    assert "log: loss, gain. " in said
    assert runyard.json("metrics", "1", "--pattern", r"loss=(?P<x>\d)") == [{"step": 1, "x": 2, "f1": 0.5}]
    runyard(*shlex.split(said.partition("reading: runyard ")[2]))
    assert runyard.json("metrics", "1", "--sources")["loss"] == "printed"
    assert runyard.json("ls")[0]["metrics"] == {"step": 4, "loss": 2, "gain": 3, "f1": 0.5}


def test_a_metrics_file_that_is_not_json_is_reported_with_its_line(runyard):
    runyard("run", "--", "sh", "-c", r"""printf '{\n"loss": oops}' > "$RUNYARD_OUTPUT/metrics.json" """)
    assert "metrics.json gave no metrics: line 2 is not JSON" in runyard("logs", "1").stdout


def test_rank_0_counts_under_a_torchrun_of_the_job(runyard):
    runyard.write(
        "train.py",
        """
        import os
        for step in (1, 2, 3):
            print("loss =", step + 10 * int(os.environ["RANK"]))
        """,
    )
    runyard("run", "--", "python", "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py")
    assert runyard.json("metrics", "1") == [{"step": step, "loss": step} for step in (1, 2, 3)]
    assert "[rank1]: loss = 13\n" in runyard("logs", "1").stdout


def test_rank_0_counts_among_forked_ranks(runyard):
    runyard.write(
        "train.py",
        """
        import sys, torch.distributed as dist, torch.multiprocessing as mp
        def train(rank):
            dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
            print(f"loss={1 + 10 * rank}")
            dist.barrier()
        mp.start_processes(train, nprocs=2, start_method="fork")
        """,
    )
    runyard("run", "--", "sh", "-c", 'GLOO_SOCKET_IFNAME=lo python train.py "$RUNYARD_OUTPUT/store"')
    assert runyard.json("metrics", "1") == [{"step": 1, "loss": 1}]


def test_names_past_the_limit_are_reported_and_crowd_out_no_result(runyard):
    script = "for at in range(1100): print(f'step=1 acc_{at}=0.5')\nprint('step=2 val_loss=0.25')"
    runyard("run", "--", "python", "-c", script)
    last = runyard.json("show", "1")["metrics"]
    assert (len(last), last["val_loss"]) == (1002, 0.25)
    assert "so acc_1000 and later ones were left out" in runyard("logs", "1").stdout
