"""Whole runs from a model on a hub whose main branch moves."""

import shutil

import pytest
import torch
import transformers
from data.test_cache_repair import zero_a_block
from train.training import stored, weights_of

from support.hub import Hub

pytestmark = pytest.mark.slow

OWN = """
import torch
import transformers
from runyard import Batch, Recipe

class Tuned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = transformers.GPT2Model.from_pretrained("lab/model")

    def forward(self, ids):
        return self.body(ids).last_hidden_state.sum()

class Own(Recipe):
    def read(self, files):
        return [[1, 2]]

    def build_model(self):
        return Tuned()

    def batch(self, draw, model):
        return Batch({"ids": torch.tensor(self.drawn(draw))}, count=len(draw))
"""
STILL = ["data.train=book.txt", "optim.lr=0", "train.steps=1", "train.batch_size=1", "train.previews=false"]


@pytest.fixture
def push(runyard, tmp_path):
    """Moves the branch to a model whose embeddings all have this value."""
    server = Hub()
    runyard.env |= server.env(tmp_path / "hf")
    runyard.write("book.txt", "to be or not to be " * 10)

    def moved(value):
        sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "n_positions": 8, "vocab_size": 264}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        torch.nn.init.constant_(model.transformer.wte.weight, value)
        model.save_pretrained(tmp_path / "model")
        return server.push("lab/model", tmp_path / "model")

    yield moved
    server.stop()


def origin(runyard, number):
    """What the run really started from, and what its record says."""
    run = stored(runyard, number)
    (table,) = [weight for weight in weights_of(run).values() if len(weight) == 264]
    (value,) = table.unique().tolist()
    return value, run.record().revisions["lab/model"]


def test_resumes_and_added_trials_keep_the_commit_and_a_new_sweep_takes_the_newest(runyard, push):
    sweep = ["run", "--recipe", "gpt2", "train.init_from=lab/model", "data.tokenizer=bytes", *STILL]
    sweep += ["--sweep", "train.seed=0"]
    old = push(1)
    runyard(*sweep)
    runyard(*sweep)
    assert len(runyard.run_folders()) == 1
    new = push(2)
    runyard(*sweep)  # it is not reused, and moves the cache's branch
    shutil.rmtree(stored(runyard, 1).latest().path / "checkpoints")
    runyard("resume", "s1", "--sweep", "train.seed=1", "train.steps=2")
    assert [origin(runyard, number) for number in (1, 2, 3)] == [(1, old), (2, new), (1, old)]
    assert "revision of lab/model" in runyard("diff", 1, 2).stdout


def test_what_an_own_recipe_loads_itself_is_pinned_and_checked(runyard, push, tmp_path):
    runyard.write("own.py", OWN)
    old = push(1)
    runyard("run", "--recipe", "own:Own", *STILL)
    push(2)
    zero_a_block(next((tmp_path / "hf").rglob("model.safetensors")))
    assert "model.safetensors of lab/model is damaged" in runyard("fork", 1).stderr
    assert [origin(runyard, number) for number in (1, 2)] == [(1, old), (1, old)]
