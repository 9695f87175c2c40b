"""W&B, MLflow and TensorBoard, each compared with its own record."""

import io
import os
import sys

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from runyard.store.run import Run
from runyard.store.samples import samples
from runyard.store.sources import declared_goal

from support.wandb_files import wandb_rows

pytestmark = pytest.mark.slow


def samples_of(runyard):
    """Each text, or each picture's size."""
    return {
        (one.step, one.name): Image.open(io.BytesIO(one.path.read_bytes())).size
        if one.is_picture
        else one.path.read_text()
        for one in samples(Run(runyard.home / "1"))
    }


def curve(runyard, name):
    return [(row["step"], row[name]) for row in runyard.json("metrics", "1", name)]


@pytest.fixture
def no_account(no_route, tmp_path):
    no_route.env = {name: value for name, value in no_route.env.items() if not name.startswith("WANDB_")}
    no_route.env |= {"NETRC": str(tmp_path / "netrc"), "WANDB_ERROR_REPORTING": "false"}
    no_route.env |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    return no_route


def test_wandb_with_no_account(no_account):
    runyard = no_account
    runyard.write(
        "train.py",
        """
        import numpy as np, PIL.Image, wandb
        assert wandb.login() is False
        wandb.init(config={"net": {"width": 3}, "hub_token": "plum-4821-harbour-97"})
        wandb.config.depth = 2
        wandb.define_metric("val/*", step_metric="round", summary="max")
        for step in (10, 20):
            print(f"step={step // 10} loss={1 / step:.1f} only_printed=7")
            wandb.log({"loss": 1 / step, "grad": {"norm": np.float32(2)}}, step=step)
        table = wandb.Table(columns=["asked", "said"], data=[["a", "plum-4821-harbour-97"]])
        picture = wandb.Image(np.zeros((4, 6, 3), "uint8"))
        wandb.log({"loss": float("nan"), "seen/x": picture, "t": table}, step=30)
        wandb.log({"val/score": 0.5, "round": 3})
        wandb.log({"iter": 250, "mfu": 0.25})
        wandb.run.summary["best"] = 0.75
        wandb.run.summary["loss"] = 0.0
        wandb.finish()
        wandb.init(mode="disabled")
        wandb.log({"no_png": PIL.Image.new("CMYK", (1, 1)), "unsent": 1}, step=400)
        """,
    )
    runyard("run", "--", "python", "train.py")
    own = [
        (row["_step"], row["loss"]) for row in wandb_rows(runyard.home / "1/work/project") if "loss" in row
    ]
    assert curve(runyard, "loss") == [*own[:2], (30, None)] and own[2][0] == 30
    assert curve(runyard, "grad.norm") == [(10, 2), (20, 2)]
    assert runyard.json("metrics", "1", "val/score", "mfu", "best", "unsent") == [
        {"step": 3, "val/score": 0.5},
        {"step": 250, "mfu": 0.25, "best": 0.75},
        {"step": 400, "unsent": 1},
    ]
    sources = runyard.json("metrics", "1", "--sources")
    assert (sources["loss"], sources["only_printed"]) == ("wandb", "printed")
    assert samples_of(runyard) == {(30, "seen.x"): (6, 4), (30, "t"): "asked\tsaid\na\t<secret:HUB_TOKEN>\n"}
    reported = runyard.json("show", "1")["reported"]
    assert reported == {"net.width": 3, "hub_token": "<secret:HUB_TOKEN>", "depth": 2}
    assert declared_goal(Run(runyard.home / "1"), "val/score") == "maximize"
    (warning,) = (line for line in runyard("logs", "1").stdout.splitlines() if "runyard: warning" in line)
    assert "CMYK" in warning


def test_wandb_runs_continue_each_others_steps_or_stand_side_by_side(no_account):
    no_account.write(
        "train.py",
        """
        import wandb
        for fold in (1, 2):
            with wandb.init():
                wandb.define_metric("acc", step_metric="epoch")
                for step in (0, 10):
                    wandb.init()  # it returns the run that is under way
                    wandb.log({"loss": fold + step}, step=step)
                wandb.log({"acc": fold, "epoch": 0})
                wandb.log({"final": fold}, step=10)
        runs = [wandb.init(reinit="create_new", name=name) for name in ("a", "b", None)]
        for step in (0, 1):
            for at, run in enumerate(runs):
                run.log({"both": at + step / 2})
        runs[0].summary["both"] = 9
        """,
    )
    no_account("run", "--", "python", "train.py")
    assert curve(no_account, "loss") == [(0, 1), (10, 11), (11, 2), (21, 12)]
    assert curve(no_account, "acc") == [(0, 1), (11, 2)]
    assert curve(no_account, "final") == [(10, 1), (21, 2)]
    for run, name in enumerate(("both", "b/both", "run5/both")):
        assert curve(no_account, name) == [(0, run), (1, run + 0.5)]
    assert curve(no_account, "summary/both") == [(1, 9)]


def test_runyard_log_takes_rank_for_a_process_only_beside_a_world_size(runyard):
    runyard.write("train.py", "import runyard, sys; runyard.log({sys.argv[1]: 1})")
    script = "RANK=16 python train.py lora; RANK=1 WORLD_SIZE=2 python train.py other"
    runyard("run", "--", "sh", "-c", script)
    assert runyard.json("metrics", "1") == [{"step": 1, "lora": 1}]


def test_a_user_who_is_logged_in_to_wandb_still_reports_there(no_account, tmp_path):
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:8123\n  login user\n  password {'a' * 40}\n")
    no_account.write(
        "train.py",
        """
        import http.server, os, threading, wandb
        class Server(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                if self.path == "/graphql":
                    print("asked with a key:", "Authorization" in self.headers)
                    os._exit(0)
                self.send_error(404)
        server = http.server.HTTPServer(("127.0.0.1", 8123), Server)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wandb.init()
        """,
    )
    no_account("run", "--", "python", "train.py", env={"WANDB_BASE_URL": "http://127.0.0.1:8123"})
    assert "asked with a key: True" in no_account("logs", "1").stdout


def test_mlflow(no_route):
    runyard = no_route
    runyard.write(
        "train.py",
        """
        import mlflow, numpy as np
        mlflow.set_tracking_uri("file:mlruns")
        with mlflow.start_run() as run:
            mlflow.log_param("rate", 0.1)
            mlflow.log_params({"depth": 2})
            for value in (3.0, 2.0):
                mlflow.log_metric("unstepped", value)
            for step in (5, 10):
                mlflow.log_metric("loss", 1 / step, step=step)
                mlflow.log_metrics({"acc": step / 20}, step)
            mlflow.MlflowClient().log_metric(run.info.run_id, "loss", 0.01, step=15)
            mlflow.log_text("words", "notes/said.txt")
            mlflow.log_image(np.zeros((4, 6, 3), "uint8"), key="seen", step=10)
            mlflow.log_table({"a": [1, 2]}, "t.json")
        """,
    )
    runyard("run", "--", "python", "train.py", env={"MLFLOW_ALLOW_FILE_STORE": "true"})
    for name, length in (("loss", 3), ("acc", 2)):
        (file,) = (runyard.home / "1/work/project/mlruns").glob(f"*/*/metrics/{name}")
        own = [(int(line.split()[2]), float(line.split()[1])) for line in file.read_text().splitlines()]
        assert curve(runyard, name) == own and len(own) == length
    assert curve(runyard, "unstepped") == [(0, 3), (1, 2)]
    assert len((runyard.home / "1/attempt-1/metrics-captured.jsonl").read_text().splitlines()) == 7
    assert runyard.json("show", "1")["reported"] == {"rate": 0.1, "depth": 2}
    assert samples_of(runyard) == {(15, "notes.said"): "words", (10, "seen"): (6, 4), (15, "t"): "a\n1\n2\n"}


def test_several_mlflow_runs_lose_no_value(no_route):
    runyard = no_route
    runyard.write(
        "train.py",
        """
        import mlflow
        mlflow.set_tracking_uri("file:mlruns")
        mlflow.log_metric("loss", 1, step=0)  # which starts a run
        mlflow.log_metric("loss", 2, step=1)
        mlflow.end_run()
        with mlflow.start_run():
            mlflow.log_metrics({"loss": 3, "late": 7}, 0)
            for fold, name in enumerate(("fold", "fold", None)):
                with mlflow.start_run(nested=True, run_name=name):
                    mlflow.log_params({"k": fold})
                    for step in (5, 10):
                        mlflow.log_metric("acc", fold + step, step)
            mlflow.log_metric("acc", 0.5)
        client = mlflow.MlflowClient()
        for at, run in enumerate([client.create_run("0", run_name=name) for name in "ab"]):
            mlflow.log_metric("side", at, run_id=run.info.run_id)
        """,
    )
    runyard("run", "--", "python", "train.py", env={"MLFLOW_ALLOW_FILE_STORE": "true"})
    assert runyard.json("metrics", "1") == [
        {"step": 0, "loss": 1, "side": 0, "b/side": 1},
        {"step": 1, "loss": 2},
        {"step": 2, "loss": 3, "late": 7, "acc": 0.5},
        {"step": 5, "fold/acc": 5, "fold-4/acc": 6, "run5/acc": 7},
        {"step": 10, "fold/acc": 10, "fold-4/acc": 11, "run5/acc": 12},
    ]
    assert runyard.json("show", "1")["reported"] == {"fold.k": 0, "fold-4.k": 1, "run5.k": 2}


def test_folds_programs_and_workers_lose_no_value(runyard):
    runyard.write(
        "train.py",
        """
        import os, sys
        from runyard_capture.reports import report
        for fold in (0, 1):
            for step in (1, 2):
                report("tensorboard", {"loss": int(sys.argv[1]) + 2 * fold + step}, step)
        if sys.argv[1] == "4":
            report("tensorboard", {"score": 1, **{f"class{at}": at for at in range(1500)}}, 1)
            if not os.fork():
                report("tensorboard", {"score": 2}, 1)
                os._exit(0)
            os.wait()
        """,
    )
    runyard("run", "--", "sh", "-c", "python train.py 0; python train.py 4")
    assert curve(runyard, "loss") == [(step, step) for step in range(1, 9)]
    last = runyard.json("show", "1")["metrics"]
    assert (last["score"], last["process2/score"], last["class1499"]) == (1, 2, 1499)


WRITER = """
    import importlib.util, sys
    sys.modules["torch"] = None  # it would be imported for nothing
    import numpy as np, tensorboardX
    print("has runyard:", importlib.util.find_spec("runyard") is not None)
    with tensorboardX.SummaryWriter(sys.argv[1]) as writer, tensorboardX.SummaryWriter("logs/val") as val:
        for step in (100, 200):
            writer.add_scalar("charts/return", step / 8, step)
            val.add_scalar("loss", 0.1, step)
            print(f"global_step={step}, return={step // 8}")
        writer.add_image("frames/first", np.zeros((3, 4, 6)), 200)
        writer.add_text("said", "words", 100)
        if len(sys.argv) > 2:
            writer.add_scalars("parts", {"a": 1, "b": 2}, 200)
            writer.add_hparams({"rate": 0.1}, {"final": 4})
"""
ROWS = [{"step": step, "charts/return": step / 8, "val/loss": 0.1} for step in (100, 200)]
SAMPLES = {(100, "said"): "words", (200, "frames.first"): (6, 4)}


def test_a_writer_in_a_python_without_runyard_that_writes_outside_the_run(runyard, tmp_path):
    runyard.write("train.py", WRITER)
    packages = os.path.realpath(os.path.dirname(os.path.dirname(Image.__file__)))
    command = [os.path.realpath(sys._base_executable), "train.py", tmp_path / "tb", "more"]
    runyard("run", "--", *command, env={"PYTHONPATH": packages})
    assert "has runyard: False" in runyard("logs", "1").stdout
    own = EventAccumulator(str(tmp_path / "tb")).Reload().Scalars("charts/return")
    assert curve(runyard, "charts/return") == [(event.step, event.value) for event in own]
    assert runyard.json("metrics", "1") == [ROWS[0], {**ROWS[1], "parts/a": 1, "parts/b": 2, "final": 4}]
    assert set(runyard.json("metrics", "1", "--sources").values()) == {"tensorboard"}
    assert samples_of(runyard) == SAMPLES
    assert runyard.json("show", "1")["reported"] == {"rate": 0.1}


def test_event_files_are_read_where_the_hook_is_not(runyard):
    runyard.write("train.py", WRITER)
    runyard("run", "--", "env", "-u", "RUNYARD_HOOK", "python", "-I", "train.py", "../beside")
    assert runyard.json("metrics", "1") == ROWS
    assert set(runyard.json("metrics", "1", "--sources").values()) == {"event file"}
    assert samples_of(runyard) == SAMPLES
    (old,) = (runyard.home / "1/work/beside").iterdir()
    (runyard.project / old.name).write_bytes(old.read_bytes())
    runyard("run", "--", "true")
    assert runyard.json("metrics", "2") == []


@pytest.mark.parametrize("python", ["python", "env -u RUNYARD_HOOK python -I"])
def test_an_event_file_outside_the_run_is_found(runyard, tmp_path, python):
    runyard.write(
        "train.py",
        """
        import os, sys, time
        from tensorboard.summary import Writer
        writer = Writer(sys.argv[1])
        writer.add_scalar("loss", 0.5, step=7)
        writer.flush()
        if sys.flags.isolated:  # with no hook, it is found while it is open, as compiled writers keep it
            with open(next(os.scandir(sys.argv[1])), "ab"):
                while not os.path.exists(os.environ["RUNYARD_ATTEMPT"] + "/metrics-events.jsonl"):
                    time.sleep(0.1)
        writer.close()
        """,
    )
    runyard("run", "--", *python.split(), "train.py", tmp_path / "tb", timeout=120)
    assert runyard.json("metrics", "1") == [{"step": 7, "loss": 0.5}]


def test_only_rank_0_counts(runyard):
    runyard.write(
        "train.py",
        """
        import os, sys
        sys.modules["torch"] = None
        import tensorboardX
        rank = int(os.environ["LOCAL_RANK"])
        with tensorboardX.SummaryWriter(f"logs/{rank}") as writer:
            writer.add_scalar("loss", 1 + rank, 1)
            writer.add_scalar(f"of_{rank}", 1, 1)
        """,
    )
    runyard("run", "--", "sh", "-c", "LOCAL_RANK=0 python train.py; sleep 1; LOCAL_RANK=1 python train.py")
    assert runyard.json("metrics", "1") == [{"step": 1, "loss": 1, "of_0": 1}]


@pytest.mark.parametrize("python", ["python", "env -u RUNYARD_HOOK python -I"])
def test_a_tag_keeps_its_own_split_and_the_step_that_the_file_has(runyard, python):
    runyard.write(
        "train.py",
        """
        import sys
        sys.modules["torch"] = None
        import tensorboardX
        with tensorboardX.SummaryWriter("runs/test") as writer:
            writer.add_scalar("train_loss", 0.5, 7.5)
        print("step 7 acc 0.25")
        """,
    )
    runyard("run", "--", "env", "RANK=16", *python.split(), "train.py")  # LoRA's, as there is no WORLD_SIZE
    assert runyard.json("metrics", "1") == [{"step": 7, "train_loss": 0.5, "acc": 0.25}]


def test_runyard_log_takes_pictures_texts_and_tables(runyard):
    runyard.write(
        "train.py",
        """
        import numpy as np, runyard
        from PIL import Image
        runyard.log(loss=1, picture=Image.new("RGB", (6, 4)), said="words", step=5)
        runyard.log({"grid/a": np.ones((3, 5, 7)), "said": "again", "odd": object()})
        """,
    )
    runyard("run", "--", "python", "train.py")
    assert runyard.json("metrics", "1") == [{"step": 5, "loss": 1}]
    assert runyard.json("metrics", "1", "--sources") == {"loss": "runyard.log"}
    expected = {(5, "picture"): (6, 4), (5, "said"): "words", (6, "grid.a"): (7, 5), (6, "said"): "again"}
    assert samples_of(runyard) == expected
    assert "leaves out odd" in runyard("logs", "1").stdout
