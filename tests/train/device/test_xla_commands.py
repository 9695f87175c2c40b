"""`train.device=xla` from the command line."""

import json
import os
import re

import numpy as np
import pytest
from nn.test_tf_checkpoint import FILES
from recipes.gpt2.test_bucket import Isolated, upload
from store.remote.emulators import Bucket, isolated_network
from train.device.on_xla import MARKS
from train.training import ending, stored, tiny_job

from runyard.data.formats import write_tokens

pytestmark = MARKS


def column(runyard, run, name):
    return [row[name] for row in runyard.json("metrics", run) if name in row]


def test_run_sh_trains_128_cores_batch_on_four_devices(tmp_path, shared):
    """Its buckets are renamed to the emulator's, and its 117M.json describes a tiny model."""
    params = json.loads((shared / "facts/params/ml-notes/117M.json").read_text())
    params |= json.loads((FILES / "gpt2/hparams.json").read_text()) | {"iterations": 1, "train_steps": 3}
    write_tokens(tokens := tmp_path / "tokens.tok16", [np.random.default_rng(0).integers(7, size=2000)])
    with isolated_network() as network, Bucket(network, "gs", tmp_path / "server") as bucket:
        files = {f"models/gpt-2/117M/{file.name}": file for file in (FILES / "gpt2").iterdir()}
        network.call(upload, {**files, "data/tensorflow.tok16": tokens}, env=bucket.env)
        runyard = Isolated(tmp_path / "host", bucket)
        runyard.write("117M.json", json.dumps(params))
        script = (shared / "formats/originals/run.sh").read_text()
        runyard.write("run.sh", re.sub(r"gs://[\w-]+", "gs://bucket", script))
        command = ["run", "run.sh", "--recipe", "gpt2", "resources.cpus=1"]
        output = runyard(*command, "train.device=xla")
        assert "4 replicas" in output.stdout + output.stderr
        runyard(*command, "train.device=cpu", "train.model_dir=null")
        assert column(runyard, 1, "tokens") == [128 * params["n_ctx"] * step for step in (1, 2, 3)]
        for name in ("train/loss", "valid/loss"):
            assert column(runyard, 1, name) == pytest.approx(column(runyard, 2, name), rel=1e-4)


def test_a_fork_has_its_parents_bits_and_eval_its_result(runyard):
    settings = {"train.device": "xla", "parallel.shard": True, "train.precision": "bf16", "train.steps": 4}
    settings |= {"train.batch_size": 4, "train.checkpoint_every": 2, "train.data_workers": 1}
    runyard("run", tiny_job(runyard, settings))
    runyard("fork", "1", "--at", "2")
    assert ending(stored(runyard, 2))[0] == ending(stored(runyard, 1))[0]
    (loss,) = column(runyard, 1, "valid/loss")
    assert str(loss) in runyard("eval", "1", "--json").stdout


def test_no_device_computes_on_more_than_its_own_samples(runyard, tmp_path):
    """In the compiled passes, a shape starts with a device's 7 samples or their 35 tokens."""
    settings = {"train.device": "xla", "parallel.shard": True, "train.precision": "bf16", "train.steps": 1}
    settings |= {"train.batch_size": 28, "train.micro_batch_size": None, "data.valid_fraction": 0}
    settings |= {"model.width": 18, "model.heads": 1, "model.context": 5}
    dump = tmp_path / "programs"
    runyard(
        "run",
        tiny_job(runyard, settings),
        env={"XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_dump_to={dump}"},
    )
    assert stored(runyard, 1).attempts()[-1].training().choices["layout"] == "4 sharded replicas"
    programs = [file.read_text() for file in dump.glob("*cpu_after_optimizations.txt")]
    (program,) = (text for text in programs if " dot(" in text)
    shapes = [list(map(int, sizes.split(","))) for sizes in re.findall(r"= \w+\[([\d,]+)\]", program)]
    assert [7, 5, 18] in shapes
    assert [shape for shape in shapes if len(shape) > 1 and {28, 140} & set(shape)] == []
