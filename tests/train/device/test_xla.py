"""XLA's CPU runtime stands in for a TPU. It needs an environment of its own, which docs/tpu.md sets up."""

from importlib.util import find_spec

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("torch_xla"), reason="needs torch_xla")]

SMALL = [
    *("data.train=text.txt", "model.layers=1", "model.width=32", "model.context=16", "resources.cpus=1"),
    *("train.steps=9", "train.batch_size=4", "train.micro_batch_size=2", "train.log_every=1"),
    *("train.precision=fp32", "train.eval_every=null", "train.checkpoint_every=3", "train.previews=false"),
    *("optim.schedule=cosine", "optim.warmup_steps=2", "optim.weight_decay=0.1"),
]
GPT2_BLOCK = ["model.positions=learned", "model.norm=layer", "model.activation=gelu", "model.bias=true"]
GPT2_BLOCK += ["model.qk_norm=false", "model.token_shift=false", "model.tie_embeddings=true"]


@pytest.fixture(autouse=True)
def _text_and_runtime(runyard):
    runyard.write("text.txt", " ".join(f"{number} squared is {number**2}." for number in range(60)))
    runyard.env["PJRT_DEVICE"] = "CPU"


def column(runyard, run, name):
    return [row[name] for row in runyard.json("metrics", run) if name in row]


@pytest.mark.parametrize(
    "settings",
    [
        ["optim.name=muon"],
        ["optim.name=adam", "optim.epsilon_style=tensorflow", *GPT2_BLOCK],
        ["optim.name=adafactor", *GPT2_BLOCK],
    ],
    ids=lambda settings: settings[0],
)
def test_losses_match_the_cpus_and_compiling_ends(runyard, settings):
    for device in ("cpu", "xla"):
        runyard("run", "gpt2-tiny", *SMALL, *settings, f"train.device={device}")
    for name in ("train/loss", "valid/loss"):
        assert column(runyard, 2, name) == pytest.approx(column(runyard, 1, name), rel=1e-4)
    compiled = column(runyard, 2, "xla/compilations")
    assert 0 < compiled[3] == compiled[-1], compiled


def test_with_dropout_a_fork_from_a_checkpoint_has_the_same_bits(runyard):
    runyard("run", "gpt2-tiny", *SMALL, "optim.name=adamw", "model.dropout=0.1", "train.device=xla")
    runyard("fork", "1", "--at", "6")
    weights = [
        path.read_bytes() for path in runyard.home.glob("*/attempt-1/checkpoints/*09/model.safetensors")
    ]
    assert len(weights) == 2 and weights[0] == weights[1]
