"""Every recipe on a GPU, through the command line: it learns, continues exactly, and samples."""

import psutil
import pytest
from recipes.umt.toy import write_corpus
from train.training import contents, prose, steps_saved, stored

from runyard.store import checkpoints

from support import wait_until

STEPS = 40
SHORT = [f"train.steps={STEPS}", "train.log_every=5", "train.checkpoint_every=10", "train.keep_checkpoints=9"]
LARGE_ENOUGH_TO_COMPILE = "model.layers=4 model.width=384 model.heads=6 model.context=256".split()


def gpt2(runyard):
    runyard.write("book.txt", prose(20_000))
    return ["gpt2-tiny", "data.train=book.txt", "model.dropout=0.1"], ["--length", "20"]


def optimus(runyard):
    runyard.write("sentences.txt", prose(5000))
    return ["optimus-tiny", "data.train=sentences.txt", "model.dropout=0.1"], []


def umt(runyard):
    write_corpus(runyard.project)
    texts = ["data.train=train.XX", "data.valid=valid.XX", "objectives.pivot.word_by_word_steps=25"]
    return ["umt-tiny", *texts], None


def dalle(runyard):
    return ["dalle-tiny", "data.shapes=300", "image_tokenizer.steps=20"], ["--prompt", "a red circle"]


def vilbert(runyard):
    return ["vilbert-tiny", "data.shapes=200", "model.dropout=0.1"], None


def recomputed(runyard):
    """The largest examples' ways to save memory."""
    runyard.write("book.txt", prose(20_000))
    job = ["gpt2-1558M", "data.train=book.txt", "data.tokenizer=chars", *LARGE_ENOUGH_TO_COMPILE]
    return [*job, "model.dropout=0.1", "optim.lr=0.01"], None


def without_masters(runyard):
    job, _ = gpt2(runyard)
    return [*job, "train.weight_rounding=stochastic", "optim.first_moment=bf16"], None


def tensors_of(runyard, number):
    files = contents(checkpoints.choose(stored(runyard, number), "last").path)
    return {name: hash(content) for name, content in files.items() if name.endswith(".safetensors")}


def losses_of(runyard, number):
    return [row["train/loss"] for row in runyard.json("metrics", number) if "train/loss" in row]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("recipe", [gpt2, optimus, umt, dalle, vilbert, recomputed, without_masters])
def test_a_recipe_learns_and_continues_exactly(runyard, device, recipe, precision):
    job, sampling = recipe(runyard)
    runyard("run", *job, *SHORT, f"train.device={device}", f"train.precision={precision}", "resources.cpus=1")
    run = len(runyard.run_folders())  # what it needs comes before it
    losses = losses_of(runyard, run)
    assert losses[-1] < losses[0]
    runyard("fork", run, "--at", 20)
    assert tensors_of(runyard, run + 1) == tensors_of(runyard, run) != {}
    if sampling is not None:
        assert runyard("sample", run, *sampling).stdout.strip()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_compiled_run_that_is_killed_ends_like_an_unbroken_one(runyard, device, tmp_path, dropout):
    """Each process compiles for itself, so the compiler may make no choice by timing."""
    if device != "cuda":
        pytest.skip("needs a GPU")
    runyard.write("book.txt", prose(20_000))
    job = ["--recipe", "gpt2", "data.train=book.txt", "data.tokenizer=chars", *LARGE_ENOUGH_TO_COMPILE]
    job += [f"model.dropout={dropout}", "train.batch_size=16", "train.micro_batch_size=8", "train.steps=300"]
    job += ["train.checkpoint_every=20", f"train.device={device}", "resources.cpus=1", "resources.gpus=0.4"]

    def uncached(name):
        return {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / name), "TORCHINDUCTOR_COMPILE_THREADS": "2"}

    broken = runyard.start("run", *job, env=uncached("broken"))
    wait_until(runyard.run_folders)
    unbroken = runyard.start("run", *job, env=uncached("unbroken"))
    wait_until(lambda: broken.poll() is not None or steps_saved(stored(runyard, 1)), timeout=600)
    for process in psutil.Process(broken.pid).children(recursive=True):
        if "runyard.worker" in process.cmdline():
            process.kill()
    assert broken.wait() != 0
    runyard("resume", 1, env=uncached("broken"))
    assert unbroken.wait() == 0, unbroken.stdout.read()
    assert tensors_of(runyard, 1) == tensors_of(runyard, 2)
    assert losses_of(runyard, 1) == losses_of(runyard, 2)
    training = stored(runyard, 1).latest().training()
    assert 0 < training.start_step < 300
    assert (training.choices["compile"], training.choices["precision"], training.inexact) == (
        True,
        "bf16",
        [],
    )
    metrics = runyard.json("show", 2)["metrics"]
    assert 0 <= metrics["gpu/utilization"] <= 1
    assert metrics["gpu/memory_gb"] > 0 < metrics["gpu/tflops"]
