"""Activation checkpointing, the choice of a micro-batch, and what is said when memory runs out."""

import pytest
import torch
from train.test_recipe_interface import Numbers
from train.training import GPT2, ending, tiny_job

from runyard.base import allocator
from runyard.base.errors import UserError
from runyard.train import memory
from runyard.train.engine import micro_batch

LARGER = {"model.layers": 4, "model.context": 64, "train.batch_size": 24, "train.steps": 2}


def peak_of_a_pass(trainer, samples):
    for weight in trainer.weights.trained.values():
        weight.grad = torch.zeros_like(weight)
    with micro_batch._PeakMemory() as measured:
        trainer.trial_pass(samples)
    return measured.peak


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "dropout"), [("fp32", 0.2), ("bf16", 0.0)])
def test_checkpointing_changes_no_gradient_and_halves_the_activations(new_run, precision, dropout):
    settings = {**LARGER, "train.precision": precision, "model.dropout": dropout}
    runs = [new_run({**settings, "train.activation_checkpointing": on}).train() for on in (False, True)]
    assert ending(runs[0].run) == ending(runs[1].run)
    plain, recomputed = (run.training.trainer for run in runs)
    assert peak_of_a_pass(recomputed, 8) < peak_of_a_pass(plain, 8) / 2
    for name, weight in plain.weights.trained.items():
        assert weight.grad.any()
        assert torch.equal(weight.grad, recomputed.weights.trained[name].grad), name


def test_checkpointing_is_refused_without_blocks(new_run):
    with pytest.raises(UserError, match="needs a model with `blocks`"):
        new_run({"train.activation_checkpointing": True}, Numbers).train()


def test_auto_picks_what_fits_and_a_resume_keeps_it(new_run, monkeypatch):
    explicit = new_run({**LARGER, "train.micro_batch_size": 4}).train()
    monkeypatch.setattr(memory, "free_memory", lambda _: peak_of_a_pass(explicit.training.trainer, 10))
    automatic = new_run({**LARGER, "train.micro_batch_size": "auto"}).train(stop_at=1)
    monkeypatch.setattr(memory, "free_memory", lambda _: 2**40)
    automatic.train()
    assert [attempt.training().choices["micro_batch_size"] for attempt in automatic.run.attempts()] == [4, 4]
    assert ending(automatic.run) == ending(explicit.run)
    roomy = new_run({**LARGER, "train.micro_batch_size": "auto"}).train(stop_at=0)
    assert roomy.training.trainer.micro_batch_size == 24


def test_reserved_memory_limits_what_is_free():
    assert memory.free_memory(2**20) < 0 < memory.free_memory(None) <= memory.total_memory()


def test_the_estimate_counts_the_state_and_follows_the_remedies():
    def estimate(optimizer="adamw", **train):
        train = {"precision": "fp32", "batch_size": 8, **train}
        return GPT2.Config(train=train, optim={"name": optimizer}).estimate().memory

    assert estimate() - estimate("adafactor") == 2 * 4 * 124_439_808
    assert 16 * 124_439_808 < estimate(micro_batch_size=1) < estimate() / 2
    assert estimate(activation_checkpointing=True) < estimate() / 2


@pytest.mark.slow
@pytest.mark.parametrize("source", ["estimate", "allocator"])
def test_running_out_of_memory_names_the_settings(runyard, source):
    runyard.write(
        "greedy.py",
        """
        import torch
        from runyard.recipes.gpt2.recipe import GPT2Recipe

        class Greedy(GPT2Recipe):
            def batch(self, draw, model):
                return torch.empty(2**60, dtype=torch.uint8)
        """,
    )
    words = ["recipe=greedy:Greedy"] if source == "allocator" else ["model.width=10000000"]
    printed = runyard("run", tiny_job(runyard), *words, code=1).stderr
    assert "out of memory" in printed
    assert memory.REMEDY in printed
    assert "Traceback" not in printed


@pytest.mark.parametrize(("own", "huge_pages"), [({}, True), ({"THP_MEM_ALLOC_ENABLE": "0"}, False)])
def test_the_users_own_allocator_settings_win(own, huge_pages):
    given = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=7", "MKL_DISABLE_FAST_MM": "", **own}
    variables = allocator.variables_for_training(given)
    assert variables["GLIBC_TUNABLES"].endswith(":glibc.malloc.tcache_count=7")  # glibc takes the last
    assert ("hugetlb" in variables["GLIBC_TUNABLES"]) == huge_pages
    assert variables["MKL_DISABLE_FAST_MM"] == ""


def test_state_that_cannot_be_mapped_counts_as_out_of_memory():
    with pytest.raises(MemoryError):
        allocator.zeros_outside_the_heap(2**60)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_refused_before_a_run_is_made(runyard):
    assert "no such device" in runyard.refuses("run", tiny_job(runyard, {"train.device": "cuda"}))
