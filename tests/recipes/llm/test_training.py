import math
import shutil

import pytest
import torch
from recipes.llm.tiny_llm import (
    END,
    LORA,
    START,
    LLMRecipe,
    pairs,
    plain_loss,
    prepared,
    reopened,
    save_model,
    settings,
    write_chats,
    write_rows,
)
from train.rank_pool import OnRanks, RankPool
from train.training import changed, ending, untimed, weights_of

from runyard.base.errors import UserError
from runyard.recipes.llm.recipe import Asking
from runyard.store import checkpoints
from runyard.store.samples import samples
from runyard.train.device.hardware import Hardware
from runyard.train.engine.trainer import Trainer, initial_model

pytestmark = pytest.mark.slow

DROPOUT = {**LORA, "model.lora.dropout": 0.2}


def column(trained, name="train/loss"):
    return [row[name] for row in untimed(trained.run) if name in row]


def evaluated(trained, changes=None):
    recipe, _ = reopened(trained, changes)
    recipe.prepare(("valid",))
    trainer = Trainer(recipe, Hardware("cpu", "fp32", 1))
    recipe.before_evaluating(trainer.infer)
    return trainer.evaluate("valid")


@pytest.fixture
def objectives(chats, preferences):
    return {
        "lora": {**DROPOUT, "data.valid": chats},
        "all": {"data.valid": chats},
        "dpo": {**DROPOUT, "objective": "dpo", "data.train": preferences, "data.valid": preferences},
    }


@pytest.fixture(scope="module")
def pool():
    yield (pool := RankPool())
    pool.close()


@pytest.mark.parametrize("kind", ["lora", "all", "dpo"])
def test_a_stopped_run_resumes_to_the_same_bits(kind, objectives, new_run):
    changes = {**objectives[kind], "train.batch_size": 3, "train.steps": 4}
    unbroken, resumed = new_run(changes).train(), new_run(changes).train(stop_at=2).train()
    (files, rows), (wanted_files, wanted_rows) = ending(resumed.run), ending(unbroken.run)
    assert rows == wanted_rows
    assert [
        name for name in files if name.endswith(".safetensors") and files[name] != wanted_files[name]
    ] == []


@pytest.mark.parametrize("kind", ["lora", "all", "dpo"])
def test_no_layout_changes_the_losses(kind, objectives, new_run, pool, llama, chats, tmp_path):
    changes = objectives[kind]
    whole = new_run({**changes, "model.pass_tokens": 9999}).train()
    here = [{"train.micro_batch_size": 1}, {"model.packing": False, "train.activation_checkpointing": True}]
    others = [new_run(changes | layout).train() for layout in here]
    for shard in (False, True) if kind == "lora" else (True,):
        layout = {"parallel.data": 2, "parallel.shard": shard, "model.pass_tokens": 99}
        others.append(
            OnRanks(pool, tmp_path / "runs", LLMRecipe, settings(llama, chats, changes | layout)).train()
        )
    for other in others:
        for name in ("train/loss", "grad_norm", "valid/loss"):
            assert column(other, name) == pytest.approx(column(whole, name), rel=1e-3), other.config
        torch.testing.assert_close(weights_of(other.run), weights_of(whole.run), rtol=0, atol=2e-3)
    assert column(whole)[-1] < column(whole)[0]


def test_the_loss_is_the_mean_over_all_answer_tokens_of_the_batch(new_run, llama, chats):
    recipe = prepared(llama, chats)
    model = initial_model(recipe)
    with torch.no_grad(), model.plain() as plain:
        total = sum(plain_loss(plain, tokens).item() for [tokens] in recipe.samples["train"])
    count = sum(tokens.trained.sum() for [tokens] in recipe.samples["train"])
    assert column(new_run({"train.steps": 1, "train.micro_batch_size": 2}).train()) == pytest.approx(
        [total / count]
    )


def test_an_overfitted_answer_stops_at_the_end_of_its_turn(new_run, tmp_path):
    taught = write_chats(tmp_path / "one.jsonl", [["Hello", "Hi #7"]])
    changes = {"data.train": taught, "data.valid": taught, "train.batch_size": 1, "train.steps": 25}
    trained = new_run({**changes, "train.previews": True, "train.eval_every": None}).train()
    recipe, model = reopened(trained)
    assert recipe.sample(model, Asking(prompt="Hello", temperature=0)) == ["Hi #7"]
    [preview] = samples(trained.run)
    assert preview.path.read_text() == "<s><|start|>user\nHello<|end|>\n<|start|>assistant\nHi #7<|end|>"

    asked = write_chats(
        tmp_path / "four.jsonl", [["Hello", answer] for answer in ("Hi #7", "Hi", "Hi #77", "So #7")]
    )
    assert not column(trained, "valid/exact_match")
    assert evaluated(trained, {"data.valid": asked})["valid/exact_match"] == 0.25
    assert (
        evaluated(trained, {"data.valid": asked, "eval.answer_pattern": r"#(\d+)"})["valid/exact_match"]
        == 0.5
    )


def test_plain_text_is_learned_and_continued_without_the_template(new_run, tmp_path):
    (book := tmp_path / "book.txt").write_text("abc" * 40)
    changes = {"objective": "text", "data.train": str(book), "model.context": 16, "train.steps": 20}
    recipe, model = reopened(new_run(changes).train())
    assert recipe.sample(model, Asking(prompt="abca", temperature=0, length=4)) == ["abcabcab"]


@pytest.mark.parametrize("tied", [True, False])
def test_lora_trains_the_chat_tokens_that_the_base_never_learned(tied, new_run, tmp_path):
    def forget(model):
        model.lm_head.weight[START:] = model.lm_head.weight[-1] * 1

    base = save_model(tmp_path / "base", edit=forget, tie_word_embeddings=tied)
    trained = new_run({**LORA, "train.init_from": base, "train.steps": 1}).train()
    recipe, model = reopened(trained)
    assert recipe.builder.adapter.tokens == [START, END]
    head = model.model.lm_head.weight
    assert (head[END] - head[-1]).abs().max().item() == pytest.approx(0.01, rel=0.1)
    assert reopened(new_run({**LORA, "train.steps": 1}).train())[0].builder.adapter.tokens == []


@pytest.mark.parametrize("changes", [{}, LORA], ids=["all", "lora"])
def test_small_updates_move_a_bf16_model(changes, new_run, tmp_path):
    base = save_model(tmp_path / "base", edit=lambda model: model.bfloat16())
    common = {**changes, "train.init_from": base, "train.steps": 1, "train.precision": "bf16"}
    before, after = (new_run({**common, "optim.lr": rate}).train() for rate in (0.0, 2e-5))
    name = next(name for name in weights_of(after.run) if "down_proj" in name and "lora_A" not in name)
    assert (weights_of(after.run)[name] != weights_of(before.run)[name]).float().mean() > 0.95
    assert column(after) == pytest.approx(
        column(new_run({**common, "train.precision": "fp32"}).train()), rel=0.02
    )
    assert after.training.trainer.model.packs


def test_a_bf16_base_stays_narrow_in_float32_training_and_changes_no_bit(
    objectives, new_run, pool, tmp_path, monkeypatch
):
    def narrow_but_one(model):
        model.bfloat16().float().model.layers[0].mlp.up_proj.weight += 1e-5

    base = save_model(tmp_path / "base", "qwen2", edit=narrow_but_one)
    changes = {**objectives["dpo"], "train.init_from": base, "train.previews": True}
    narrow = new_run(changes).train(stop_at=2).train()
    mlp = narrow.training.trainer.model.model.model.layers[0].mlp
    assert (mlp.gate_proj.weight.dtype, mlp.up_proj.weight.dtype) == (torch.bfloat16, torch.float32)
    layout = changed(narrow.config, {"parallel.data": 2, "train.activation_checkpointing": True})
    replicas = OnRanks(pool, tmp_path / "runs", LLMRecipe, layout).train()
    assert column(replicas) == pytest.approx(column(narrow), rel=1e-3)

    monkeypatch.setattr("runyard.recipes.llm.builder.LEAN_UNDER_LORA", ())
    wide = new_run(changes).train()
    assert untimed(narrow.run) == untimed(wide.run)
    torch.testing.assert_close(weights_of(narrow.run), weights_of(wide.run), rtol=0, atol=0)


@pytest.mark.parametrize(("first", "second"), [(LORA, LORA), (LORA, {}), ({}, LORA)])
def test_dpos_reference_is_the_model_as_its_training_began(first, second, new_run, preferences, tmp_path):
    tuned = new_run(first).train()
    other = write_rows(tmp_path / "other.jsonl", pairs(range(20, 23)))
    dpo = {**second, "objective": "dpo", "data.train": preferences, "train.init_from": str(tuned.run.path)}
    unbroken = new_run({**dpo, "data.valid": other}).train()
    assert column(unbroken)[0] == pytest.approx(math.log(2), abs=1e-5)

    resumed = new_run(dpo).train(stop_at=1)
    _, model = reopened(tuned)
    [pair] = resumed.training.recipe.samples["train"][:1]
    with torch.no_grad(), model.plain() as plain:
        scores = [-plain_loss(plain, tokens).item() for tokens in pair]
    assert resumed.training.recipe._reference.of([pair])[0] == pytest.approx(scores, rel=1e-5)

    on_new_pairs = evaluated(resumed.train({"train.data_workers": 1}), {"data.valid": other})
    assert on_new_pairs["valid/loss"] == pytest.approx(column(unbroken, "valid/loss")[0], rel=1e-4)
    assert column(resumed) == column(unbroken)

    shutil.rmtree(tuned.run.path)  # the scores are kept, and so is any base that was that run's
    assert evaluated(unbroken)["valid/loss"] == column(unbroken, "valid/loss")[0]
    with pytest.raises(UserError, match="reference model is no longer"):
        evaluated(resumed, {"data.valid": other})


def test_the_first_dpo_losses_are_trls(new_run, llama, tmp_path):
    import datasets
    import trl

    rows = [
        {"prompt": f"What is {n}+1?", "chosen": f" It is {n + 1}.", "rejected": " No" + "!" * n}
        for n in range(4)
    ]
    changes = {
        "objective": "dpo",
        "data.train": write_rows(tmp_path / "bare.jsonl", rows),
        "train.batch_size": 4,
    }
    ours = new_run({**changes, "train.steps": 4, "optim.lr": 1e-3}).train()
    arguments = trl.DPOConfig(
        str(tmp_path / "trl"),
        per_device_train_batch_size=4,
        max_steps=4,
        learning_rate=1e-3,
        adam_epsilon=1e-4,
        lr_scheduler_type="constant",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    theirs = trl.DPOTrainer(llama, args=arguments, train_dataset=datasets.Dataset.from_list(rows))
    theirs.train()
    losses = [row["loss"] for row in theirs.state.log_history if "loss" in row]
    assert losses[-1] < 0.5 and column(ours) == pytest.approx(losses, rel=1e-3)


def test_a_rank_16_checkpoint_of_smollm2_is_under_70_mb(new_run, tmp_path):
    taught = write_chats(tmp_path / "one.jsonl", [["Hi", "Hello"]])
    changes = {
        "train.init_from": "HuggingFaceTB/SmolLM2-135M",
        "data.train": taught,
        "model.lora": {"rank": 16},
    }
    changes |= {
        "data.template": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "train.steps": 1,
        "train.batch_size": 1,
    }
    trained = new_run(changes).train()
    assert sum(file.stat().st_size for file in checkpoints.choose(trained.run, "last").path.iterdir()) < 70e6
    assert trained.training.recipe.builder.adapter.tokens == [1, 2]
    assert trained.training.recipe.assets["base"]["location"].startswith("HuggingFaceTB/SmolLM2-135M@")


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_data_worker_changes_nothing(new_run, chats, preferences, capsys, objective):
    data = {"objective": objective, "data.train": str(preferences if objective == "dpo" else chats)}
    short = {**DROPOUT, **data, "train.steps": 3, "train.previews": False}
    alone, helped = (new_run({**short, "train.data_workers": count}).train() for count in (0, 1))
    assert ending(helped.run) == ending(alone.run)
    assert "Training goes on without" not in capsys.readouterr().err
