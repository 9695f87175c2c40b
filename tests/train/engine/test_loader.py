"""Batches that are built ahead, in other processes, are those that the trainer would have built."""

import faulthandler
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import tokenizers
import torch
from recipes.dalle import tiny_dalle
from recipes.optimus import tiny_vae
from recipes.umt import toy
from recipes.vilbert import toy as tiny_vilbert
from torch import nn
from train.training import GPT2, InProcess, ending, untimed

from runyard.base.errors import UserError
from runyard.recipes import recipe_class
from runyard.store import checkpoints
from runyard.train import memory
from runyard.train.batches import Batch
from runyard.train.engine import prefetch
from runyard.train.engine.loading_process import LoadingProcess, Unsendable
from runyard.train.recipe import Recipe
from runyard.train.setup import has_pure_batches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there are no loading processes")

SHORT = {"train.steps": 8, "train.batch_size": 4, "train.micro_batch_size": 3, "train.log_every": 1}


class Fit(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4096)
        self.builders = {}

    def forward(self, x, step, builder):
        self.builders[step] = builder
        return (self.layer(x) - 1).square().sum()


class Noisy(Recipe):
    pure_batches = True

    def prepare(self, splits=()):
        self.samples, self.trainer = {"train": range(40)}, os.getpid()
        return {}

    def build_model(self):
        self.model = Fit()
        return self.model

    def batch(self, draw, model):
        noise = [random.random(), np.random.rand(), torch.randn(2**17).sum() / 300]  # which threads share
        x = np.array([[sample / 40, *noise] for sample in self.drawn(draw)], np.float32)
        inputs = {"x": x + self.shift(draw, model), "step": draw.step, "builder": os.getpid()}
        return Batch(inputs, len(draw))

    def shift(self, draw, model):
        return 0


def built_ahead(run):
    return [step for step, builder in run.training.recipe.model.builders.items() if builder != os.getpid()]


def with_one_worker(new_run, recipe):
    """A run that has been found to end as it does with none."""
    alone, helped = (new_run({**SHORT, "train.data_workers": count}, recipe).train() for count in (0, 1))
    assert ending(helped.run) == ending(alone.run)
    return helped


def test_any_number_of_workers_gives_the_same_bits_and_none_is_left(new_run):
    before = psutil.Process().children()
    alone = new_run({**SHORT, "train.data_workers": 0}, Noisy).train(threads=2)
    helped = new_run({**SHORT, "train.data_workers": 1}, Noisy).train(stop_at=3, threads=2)
    assert (built_ahead(alone), built_ahead(helped)) == ([], [1, 2])
    helped.train({"train.data_workers": 3}, threads=2)
    assert len(set(helped.training.recipe.model.builders.values())) == 4
    assert ending(helped.run) == ending(alone.run)
    assert set(psutil.Process().children()) <= set(before)


def test_a_batch_that_uses_the_model_is_built_by_the_trainer(new_run):
    class Taught(Noisy):
        def shift(self, draw, model):
            return model.layer.weight.sum().item() if draw.step % 2 and isinstance(model, Fit) else 0

    assert built_ahead(with_one_worker(new_run, Taught)) == [2, 4, 6]


def test_a_worker_never_reads_stale_weights(new_run, capsys):
    class Peeking(Noisy):
        def shift(self, draw, model):
            if os.getpid() != self.trainer:
                faulthandler.disable()  # pytest's would print the worker's stack
            return self.model.layer.weight.sum().item()

    assert built_ahead(with_one_worker(new_run, Peeking)) == []
    assert f"ended by signal {signal.SIGSEGV:d}" in capsys.readouterr().err


def test_an_error_in_a_batch_is_raised_as_it_is_at_its_own_step(new_run):
    class Faulty(Noisy):
        def shift(self, draw, model):
            if draw.step == 5:
                raise UserError("sample 7 has no label.")
            return 0

    run = new_run({**SHORT, "train.data_workers": 2}, Faulty)
    with pytest.raises(UserError, match=r"^sample 7 has no label\.$"):
        run.train()
    assert (untimed(run.run)[-1]["step"], built_ahead(run)) == (5, [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("number", "said"),
    [
        (signal.SIGKILL, "was ended by signal 9"),
        pytest.param(signal.SIGSTOP, "sent nothing for", marks=pytest.mark.slow),
    ],
)
def test_training_goes_on_without_a_worker_that_dies_or_hangs(new_run, capsys, monkeypatch, number, said):
    class Mortal(Noisy):
        def shift(self, draw, model):
            if draw.step == 1 and os.getpid() != self.trainer:
                os.kill(os.getpid(), number)
            return 0

    if number == signal.SIGSTOP:
        monkeypatch.setattr(prefetch, "_PATIENCE_SECONDS", 0.1)
    assert built_ahead(with_one_worker(new_run, Mortal)) == []
    assert said in capsys.readouterr().err


def test_batches_that_cannot_be_sent_are_built_by_the_trainer(new_run, capsys):
    class WithFunction(Noisy):
        def batch(self, draw, model):
            return Batch({**super().batch(draw, model).inputs, "builder": lambda: None}, len(draw))

    with_one_worker(new_run, WithFunction)
    assert "batches cannot be built ahead" in capsys.readouterr().err


class Slow(Noisy):
    def shift(self, draw, model):
        time.sleep(0.01)
        return 0


@pytest.fixture
def eager(monkeypatch):
    """Even a short run is worth a worker, however busy this machine is."""
    for name in ("_LEAST_GAIN_SECONDS", "_LEAST_SHARE", "_HINT_GAIN_SECONDS", "_HINT_SHARE"):
        monkeypatch.setattr(prefetch, name, 0)
    monkeypatch.setattr(prefetch, "usable_cpus", lambda: 2)
    monkeypatch.setattr(memory, "below_peak", lambda: 0)
    monkeypatch.setattr(memory, "free_memory", lambda _: 2**40)


def test_workers_start_by_themselves_for_slow_batches_if_there_is_memory(new_run, eager, monkeypatch):
    assert built_ahead(new_run(SHORT, Slow).train()) == [4, 5, 6, 7]
    monkeypatch.setattr(memory, "free_memory", lambda _: 2**20)
    assert built_ahead(new_run(SHORT, Slow).train()) == []


def test_workers_start_after_a_save_which_training_does_not_wait_for(new_run, eager, monkeypatch):
    class Releasing(Slow):
        def shift(self, draw, model):
            if draw.step == 5 and os.getpid() == self.trainer:
                may_write.set()
                for thread in threading.enumerate():
                    if thread.name == "saver":
                        thread.join()
            return super().shift(draw, model)

    def held_up(path, pieces):
        assert may_write.wait(20)
        return write_file(path, pieces)

    may_write, write_file = threading.Event(), checkpoints.write_file
    monkeypatch.setattr(checkpoints, "write_file", held_up)
    run = new_run({**SHORT, "train.checkpoint_every": 3, "train.eval_every": None}, Releasing)
    assert built_ahead(run.train()) == [6, 7]


def test_a_worker_tokenizes_even_if_the_user_asks_for_parallel_tokenizers(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))

    def encode(count):
        return [found.ids for found in tokenizer.encode_batch(["a"] * count)]

    expected, process = encode(50), LoadingProcess(encode, [])
    try:
        assert process.ask(50).result(20) == expected
    finally:
        process.close()


def test_cheap_batches_start_no_worker(new_run, eager, monkeypatch):
    monkeypatch.setattr(prefetch, "_LEAST_SECONDS", 5)
    assert built_ahead(new_run(SHORT, Slow).train()) == []


def test_a_recipe_that_promises_nothing_is_never_forked(new_run, eager, capsys):
    class Counting(Slow):
        pure_batches = False

    class Extended(GPT2):
        pass

    assert built_ahead(new_run(SHORT, Counting).train()) == []
    assert "set `pure_batches = True` in Counting" in capsys.readouterr().err
    with pytest.raises(UserError, match="Counting does not say so"):
        new_run({**SHORT, "train.data_workers": 2}, Counting).train()
    assert has_pure_batches(GPT2) and not has_pure_batches(Extended)


def test_tensors_arrive_with_their_strides_and_alignment_but_without_the_rest_of_their_storage():
    whole = torch.randn(1000, 6, 5)
    views = [
        whole[3:5].permute(2, 0, 1),
        whole[7, :, 1:],
        whole[0, 0, 3],
        whole[9, 0].expand(4, 5),
        whole[:0],
    ]
    views += [whole.bfloat16()[1], whole[2] > 0]
    process = LoadingProcess([views, torch.zeros(300, 4000)[:, 0], views[:1]].__getitem__, [])
    try:
        for found, view in zip(process.ask(0).result(), views, strict=True):
            torch.testing.assert_close(found, view, rtol=0, atol=0, check_stride=True)
            assert found.data_ptr() % 64 == view.data_ptr() % 64
            assert found.untyped_storage().nbytes() < 400
        with pytest.raises(Unsendable, match="far larger"):
            process.ask(1).result()
        assert len(process.ask(2).result()) == 1
    finally:
        process.close()


def umt_config(folder, changes):
    toy.write_corpus(folder)
    return toy.tiny_config(changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("dalle", tiny_dalle.tiny_config),
        ("vilbert", tiny_vilbert.tiny_config),
        ("optimus", tiny_vae.tiny_config),
        ("umt", umt_config),
    ],
)
def test_built_in_recipes_train_alike_with_a_worker(tmp_path, monkeypatch, name, config):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    recipe = recipe_class(name)
    settings = config(tmp_path, {"train.steps": 3, "train.previews": False})
    alone = InProcess(tmp_path / "runs", recipe, settings).train({"train.data_workers": 0})
    batch, built_here = recipe.batch, set()

    def noted(self, draw, model):
        if draw.step:
            built_here.add(self.directions[draw.stream].kind if name == "umt" else draw.stream)
        return batch(self, draw, model)

    monkeypatch.setattr(recipe, "batch", noted)
    helped = InProcess(tmp_path / "runs", recipe, settings).train({"train.data_workers": 1})
    assert ending(helped.run) == ending(alone.run)
    assert built_here == ({"pivot"} if name == "umt" else set())
