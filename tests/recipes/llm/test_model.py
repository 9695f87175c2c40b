"""Losses and gradients against plain transformers and PEFT, one conversation at a time."""

import json

import numpy as np
import peft
import pytest
import torch
from recipes.llm.tiny_llm import (
    LORA,
    PACKED,
    PADDED,
    load_plain,
    plain_loss,
    prepared,
    save_model,
    write_chats,
)

from runyard.recipes.llm.dropout import Dropout, context_hashes
from runyard.recipes.llm.lora import _Adapted
from runyard.recipes.llm.model import preference_sums
from runyard.train.engine.trainer import initial_model

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def twins(recipe, folder):
    """Our model and the plain one, with the same adapters, none of them zero."""
    ours, theirs = initial_model(recipe).train(), load_plain(folder)
    if adapter := recipe.builder.adapter:
        config = peft.LoraConfig(r=adapter.rank, lora_alpha=2 * adapter.rank, target_modules="all-linear")
        peft.get_peft_model(theirs, config).eval()
        with torch.no_grad():
            for name, weight in ours.model.named_parameters():
                if "lora_" in name:
                    theirs.get_parameter(name).copy_(weight.normal_(0, 0.02))
    return ours, theirs


def assert_same_gradients(ours, theirs):
    wanted = {name: weight.grad for name, weight in theirs.named_parameters() if weight.grad is not None}
    found = {name: weight.grad for name, weight in ours.model.named_parameters() if weight.grad is not None}
    assert wanted and found.keys() == wanted.keys()
    largest = max(gradient.norm() for gradient in wanted.values())
    for name, gradient in wanted.items():
        assert (found[name] - gradient).norm() <= 2e-4 * gradient.norm() + 1e-6 * largest, name


def assert_matches_plain(recipe, folder):
    ours, theirs = twins(recipe, folder)
    samples = list(recipe.samples["train"])
    loss = ours(samples)["loss"]
    expected = sum(plain_loss(theirs, tokens) for [tokens] in samples)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    (loss + expected).backward()
    assert_same_gradients(ours, theirs)
    return ours


@pytest.mark.parametrize("changes", [{}, LORA], ids=["all", "lora"])
@pytest.mark.parametrize("kind", [*PACKED, *PADDED])
def test_loss_and_gradients_are_those_of_plain_transformers(kind, changes, chats, tmp_path):
    folder = save_model(tmp_path / kind, kind)
    assert assert_matches_plain(prepared(folder, chats, changes), folder).packs == (kind in PACKED)


@pytest.mark.parametrize(("kind", "changes"), [("mixtral", {}), ("qwen3_moe", {"model.packing": False})])
def test_experts_are_balanced_as_transformers_does_for_each_sequence_alone(kind, changes, chats, tmp_path):
    folder = save_model(tmp_path / kind, kind, output_router_logits=True, router_aux_loss_coef=0.5)
    recipe = prepared(folder, chats, changes)
    ours, theirs = twins(recipe, folder)
    samples = list(recipe.samples["train"])
    plain = sum(plain_loss(theirs, tokens) for [tokens] in samples)
    balance = sum(
        0.5
        * int(tokens.trained.sum())
        * theirs(torch.from_numpy(tokens.ids[: tokens.trained.nonzero()[0][-1]])[None]).aux_loss
        for [tokens] in samples
    )
    sums = ours(samples)
    assert sums["balance_loss"].item() == pytest.approx(balance.item(), rel=1e-5)
    (sums["loss"] + plain + balance).backward()
    assert_same_gradients(ours, theirs)
    assert ours.eval()(samples)["loss"].item() == pytest.approx(plain.item(), rel=1e-5)


def test_smollm2_matches_plain_transformers_and_the_published_loss(tmp_path):
    exchanges = [["What is 2+2?", "2+2 is 4."], ["What is a cat?", "A pet.", "Why?", "It purrs."]]
    recipe = prepared(SMOL, write_chats(tmp_path / "two.jsonl", exchanges), {"model.lora": {"rank": 16}})
    assert recipe.builder.adapter.tokens == []
    ours = assert_matches_plain(recipe, SMOL)
    assert ours.packs and sum(each.numel() for each in ours.parameters() if each.requires_grad) == 4_884_480
    with torch.no_grad():
        for name, weight in ours.named_parameters():
            weight *= "lora_B" not in name
        assert ours([recipe.samples["train"][0]])["loss"].item() == pytest.approx(7.0864, abs=2e-3)


@pytest.mark.parametrize("changes", [{}, LORA], ids=["all", "lora"])
def test_dpo_gradients_are_those_of_the_formula(changes, llama, preferences):
    recipe = prepared(llama, preferences, {"objective": "dpo", **changes})
    ours, theirs = twins(recipe, llama)
    samples = list(recipe.samples["train"])
    scores = torch.stack([-plain_loss(theirs, tokens) for pair in samples for tokens in pair]).view(-1, 2)
    reference = scores.detach() + torch.arange(14).view(7, 2) ** 2 / 10
    moved = scores - reference
    expected = -torch.nn.functional.logsigmoid(0.1 * (moved[:, 0] - moved[:, 1])).sum()
    loss = ours(samples, reference=reference, beta=0.1)["loss"]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    (loss + expected).backward()
    assert_same_gradients(ours, theirs)


def test_dpo_gives_the_reference_values():
    scores = torch.tensor([[-10.0, -15.0]], requires_grad=True)
    loss = preference_sums(scores, torch.tensor([[-12.0, -14.0]]), 0.1)["loss"]
    loss.backward()
    assert (loss.item(), scores.grad[0, 0].item()) == pytest.approx((0.554355, -0.042556), abs=1e-6)


def test_both_spellings_of_rotary_scaling_count(chats, tmp_path):
    scaling = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 64
    folder = save_model(tmp_path / "model", rope_parameters={**scaling, "rope_theta": 5e5})
    config = json.loads((path := tmp_path / "model/config.json").read_text())
    del config["rope_parameters"]

    def loss():
        recipe = prepared(folder, chats)
        return assert_matches_plain(recipe, folder)([recipe.samples["train"][4]])["loss"].item()

    new = loss()
    path.write_text(json.dumps(config | {"rope_theta": 5e5, "rope_scaling": scaling}))
    assert loss() == new
    path.write_text(json.dumps(config | {"rope_theta": 5e5}))
    assert loss() != pytest.approx(new, rel=1e-3)


def test_an_architecture_that_lets_neighbours_leak_goes_without_packing(llama, chats, capsys):
    def leak(_module, _inputs, output):
        return output + torch.nn.functional.pad(output, (0, 0, 1, -1))  # each token gets the one before it

    recipe = prepared(llama, chats)
    ours, theirs = twins(recipe, llama)
    for model in (ours.model, theirs):
        model.model.layers[0].mlp.register_forward_hook(leak)
    samples = list(recipe.samples["train"])
    expected = sum(plain_loss(theirs, tokens) for [tokens] in samples)
    assert ours(samples)["loss"].item() == pytest.approx(expected.item(), rel=1e-5)
    assert "different results when it was packed" in capsys.readouterr().err


@pytest.mark.parametrize("packing", [True, False])
def test_with_dropout_a_conversations_loss_is_as_if_it_were_alone(packing, llama, chats):
    recipe = prepared(llama, chats, {**LORA, "model.lora.dropout": 0.5, "model.packing": packing})
    model, _ = twins(recipe, llama)
    samples = list(recipe.samples["train"])
    with torch.no_grad():
        together = [model(samples, seed)["loss"].item() for seed in (1, 2, None)]
        alone = sum(model([sample], 1)["loss"].item() for sample in samples)
    assert together[0] == pytest.approx(alone, rel=1e-6)
    assert min(np.diff(sorted(together))) > 1e-5 * alone


def test_dropout_has_its_rate_and_differs_between_tokens_and_layers():
    dropout = Dropout(0.25)
    layers = [dropout.add_layer(512), dropout.add_layer(512)]
    dropout.begin(context_hashes(np.zeros(200, np.int64)), 0, torch.device("cpu"))
    first, second = (masks[choices] for masks, choices in map(dropout.masks, layers))
    assert first.mean().item() == pytest.approx(0.75, abs=0.01)
    for pair in (first * second, first[1:] * first[:-1], first[:, 1:] * first[:, :-1]):
        assert pair.mean().item() == pytest.approx(0.75**2, abs=0.01)


@pytest.mark.parametrize("is_gated", [False, True])
def test_the_adapters_backward_pass_is_right_with_dropout(is_gated):
    shapes = [(5, 6), (2, 6), (4, 2), (5, 6)]
    x, down, up, gate = (torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in shapes)
    weight, masks = torch.randn(4, 6).double(), (torch.rand(5, 6) < 0.5).float()

    def adapted(x, down, up, gate):
        gate = gate if is_gated else None
        return _Adapted.apply(x, weight, None, down, up, 1.5, masks, torch.arange(5), gate)

    seen = torch.nn.functional.silu(gate) * x if is_gated else x
    expected = seen @ weight.T + 1.5 * (seen * masks) @ down.T @ up.T
    torch.testing.assert_close(adapted(x, down, up, gate), expected)
    assert torch.autograd.gradcheck(adapted, (x, down, up, gate))


def test_an_adapted_mlp_keeps_only_two_of_its_wide_tensors(llama, chats):
    mlp, kept = initial_model(prepared(llama, chats, LORA)).model.model.layers[0].mlp, []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        mlp(torch.randn(1, 5, mlp.hidden_size, requires_grad=True))
    assert [each.numel() for each in kept].count(5 * mlp.intermediate_size) == 2
