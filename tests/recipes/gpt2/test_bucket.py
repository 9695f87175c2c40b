"""run.sh's command line at a tiny size, against the storage emulator in a network with no way out."""

import json
import signal
import subprocess

import numpy as np
import pytest
import torch
from nn.test_tf_checkpoint import FILES
from store.remote.emulators import Bucket, isolated_network
from train.training import GPT2, InProcess, changed, steps_saved, stored, untimed, weights_of

from runyard.data.formats import write_tokens

from support import Runyard, wait_until

PARAMS = {
    **json.loads((FILES / "gpt2/hparams.json").read_text()),
    "batch_size_per_core": 1,
    "iterations": 20,
    "train_steps": -1,
    "max_steps": 100_000,
    "warmup_steps": 0,
    "lr": 0.01,
    "res_dropout": 0.1,
}
FLAGS = (
    "--params 117M.json --model_dir gs://bucket/run0 --restore_dir gs://bucket/models/117M "
    "--restore_trainable_variables true --num_cores 8 --dataset gs://bucket/tensorflow.tok16"
).split()


class Isolated(Runyard):
    """Its commands run inside the namespace, with the emulator's address and no credentials."""

    def __init__(self, folder, bucket):
        super().__init__(folder, folder / "cache")
        own = {name: value for name, value in self.env.items() if name.startswith("RUNYARD_")}
        self.env = bucket.network.environment({**own, **bucket.env})
        self.command = lambda *arguments: bucket.network.command(*Runyard.command(*arguments))


@pytest.fixture
def machines(tmp_path):
    with isolated_network() as network, Bucket(network, "gs", tmp_path / "server") as bucket:
        first, second = (Isolated(tmp_path / name, bucket) for name in ("first", "second"))
        yield bucket, first, second
        first.close()
        second.close()


def upload(files):
    from runyard.base import storage

    for name, file in files.items():
        storage.upload(file, f"gs://bucket/{name}")


@pytest.mark.slow
def test_a_killed_run_continues_from_the_bucket_in_a_new_home(tmp_path, monkeypatch, machines):
    bucket, first, second = machines
    write_tokens(tokens := tmp_path / "tensorflow.tok16", [np.random.default_rng(0).integers(7, size=500)])
    files = {f"models/117M/{file.name}": file for file in (FILES / "gpt2").iterdir()}
    bucket.network.call(upload, {**files, tokens.name: tokens}, env=bucket.env)
    first.write("117M.json", json.dumps(PARAMS))
    command = ["run", "--recipe", "gpt2", "resources.cpus=1"]

    process = first.start(*command, "--", *FLAGS, stdout=subprocess.DEVNULL)
    wait_until(lambda: process.poll() is not None or list(bucket.folder.rglob("*manifest.json")))
    first.close()
    assert process.returncode == -9

    second.write("117M.json", json.dumps(PARAMS))
    assert "gs://bucket/run0 belongs to another run" in second.refuses(*command, "--", *FLAGS)
    process = second.start("resume", "gs://bucket/run0")
    wait_until(
        lambda: process.poll() is not None or list(second.home.glob("1/attempt-*2/checkpoints/step-*"))
    )
    process.send_signal(signal.SIGINT)
    printed = process.communicate()[0]
    assert process.returncode == 130, printed
    resumed = stored(second, 1)
    last = steps_saved(resumed)[-1]
    assert 0 < resumed.latest().training().start_step < last
    assert list(bucket.folder.rglob(f"writer-000002*/step-{last:08}/manifest.json"))

    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    local = {"train.model_dir": None, "train.init_from": str(FILES / "gpt2"), "data.train": str(tokens)}
    unbroken = (
        InProcess(tmp_path / "runs", GPT2, changed(resumed.record().job.config, local))
        .train(stop_at=last)
        .run
    )
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), rtol=0, atol=0)
    assert untimed(resumed) == untimed(unbroken)
