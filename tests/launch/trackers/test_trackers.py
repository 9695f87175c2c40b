import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import wait_until
from support.wandb_files import wandb_records, wandb_rows

# Saves after step 2, and at its first try dies after step 3 with a value that must not count.
SCRIPT = """
import io, os, runyard
from PIL import Image
from runyard.store.run import Attempt
from runyard.store.samples import write_samples

resuming = "RUNYARD_RESUMING" in os.environ
for step in (3, 4) if resuming else (1, 2, 3):
    runyard.log({"loss": 1 / step if resuming or step < 3 else 99.0}, step=step)
if resuming:
    Image.new("RGB", (3, 2), "red").save(picture := io.BytesIO(), "PNG")
    named = {"sheet": picture.getvalue(), "text": "<b>*as is*</b>"}
    write_samples(Attempt.at(os.environ["RUNYARD_ATTEMPT"]), 4, named)
raise SystemExit(not resuming)
"""
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def events(runyard, run=1):
    return EventAccumulator(str(runyard.home / f"{run}/tensorboard")).Reload()


@pytest.fixture
def offline(no_route):
    no_route.env |= OFFLINE
    return no_route


@pytest.mark.slow
def test_a_retried_run_is_one_run_in_both_trackers(offline):
    runyard = offline
    runyard.write("train.py", SCRIPT)
    job = (
        "{command: python train.py, config: {rate: 0.5, api_key: made-up-key-123}, resume: true, retries: 1}"
    )
    runyard.write("job.yaml", job)
    runyard("run", "job.yaml", "track=[tensorboard,wandb]", "env.WANDB_PROJECT=shapes")
    assert "warning" not in runyard("logs", "1").stdout

    read = events(runyard)
    assert [(point.step, point.value) for point in read.Scalars("loss")] == [
        (step, pytest.approx(1 / step)) for step in (1, 2, 3, 4)
    ]
    assert [(image.step, image.width, image.height) for image in read.Images("samples/sheet")] == [(4, 3, 2)]
    assert read.Tensors("samples/text")[0].tensor_proto.string_val == [b"    <b>*as is*</b>"]

    runs = [record.run for record in wandb_records(runyard.home / "1") if record.HasField("run")]
    assert {(run.run_id, run.project) for run in runs} == {(runs[0].run_id, "shapes")}
    assert {item.key: item.value_json for item in runs[0].config.update}["rate"] == "0.5"
    assert [
        record.exit.exit_code for record in wandb_records(runyard.home / "1") if record.HasField("exit")
    ] == [1, 0]
    assert [row["step"] for row in wandb_rows(runyard.home / "1") if "loss" in row] == [1, 2, 3, 4]
    (page,) = runyard.home.glob("1/wandb/offline-run-*/files/media/html/**/*.html")
    assert "&lt;b&gt;*as is*" in page.read_text()
    assert len(list(runyard.home.glob("1/wandb/offline-run-*/files/media/images/**/*.png"))) == 1
    stored = [path for path in runyard.home.rglob("*") if path.is_file() and "snapshots" not in path.parts]
    assert [path for path in stored if b"made-up-key-123" in path.read_bytes()] == []

    sent = len(wandb_rows(runyard.home / "1"))
    assert len(runyard("track", "1").stdout.splitlines()) == 2
    assert len(wandb_rows(runyard.home / "1")) == sent
    assert len(events(runyard).Scalars("loss")) == 4


@pytest.mark.slow
def test_rows_arrive_while_the_job_runs(runyard):
    runyard.write("job.yaml", "{command: 'echo loss=0.5; sleep 600', track: tensorboard}")
    runyard("run", "job.yaml", "--detach")
    wait_until(
        lambda: (runyard.home / "1/tensorboard").exists() and events(runyard).Tags()["scalars"], interval=0.3
    )
    assert "is already being sent" in runyard.refuses("track", "1")
    runyard("cancel", "1")
    assert "warning" not in runyard("logs", "1").stdout


@pytest.mark.slow
def test_a_failing_tracker_stops_neither_the_job_nor_the_other_tracker(offline):
    offline.write(
        "job.yaml", "{command: 'echo loss=0.5', track: [wandb, tensorboard], env: {WANDB_MODE: no-such}}"
    )
    offline("run", "job.yaml")
    assert "warning: wandb failed" in offline("logs", "1").stdout
    assert events(offline).Scalars("loss")[0].value == 0.5
    assert "wandb failed" in offline("track", "1", env={"WANDB_MODE": None}, code=1).stderr


@pytest.mark.slow
def test_any_run_can_be_sent_afterwards(runyard):
    runyard("run", "--", "echo", "loss=0.25")
    assert "--to tensorboard" in runyard.refuses("track", "1")
    assert runyard("track", "1", "--to", "tensorboard").stdout == f"{runyard.home}/1/tensorboard\n"
    assert events(runyard).Scalars("loss")[0].value == 0.25
    runyard.write("job.yaml", "{command: 'true', track: mlflow}")
    assert "'tensorboard' or 'wandb'" in runyard.refuses("run", "job.yaml")
