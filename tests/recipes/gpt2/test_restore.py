"""Restoring everything, or only the weights, from each kind of source; and exporting."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from nn.test_tf_checkpoint import FILES, rewrite
from recipes.gpt2.test_recipe import saved_by_transformers, starting_from
from train.training import (
    GPT2,
    TINY,
    InProcess,
    changed,
    prose,
    steps_saved,
    stored,
    tiny_job,
    untimed,
    weights_of,
)

from runyard.base.errors import UserError
from runyard.data import tokenizers
from runyard.data.formats import write_tokens
from runyard.nn.convert.hf_gpt2 import from_hugging_face
from runyard.nn.convert.tf_bundle import Bundle
from runyard.nn.convert.tf_gpt2 import OpenAICheckpoint
from runyard.optim.adafactor import Adafactor
from runyard.store import checkpoints
from runyard.train.engine.trainer import initial_model
from runyard.worker import export

from support.cases import mostly_slow

EXPECTED = json.loads((FILES / "expected.json").read_text())


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def new_run(tmp_path):
    (book := tmp_path / "book.txt").write_text(prose())
    return lambda changes: InProcess(
        tmp_path / "runs", GPT2, changed(TINY, {"data.train": str(book), **changes})
    )


@pytest.fixture
def from_tensorflow(tmp_path):
    write_tokens(tokens := tmp_path / "a.tok16", [np.arange(60) % 7])

    def make(folder, changes):
        train = {"init_from": str(folder), "restore": "everything", "steps": 2, "precision": "fp32"}
        config = changed({"train": train, "data": {"train": str(tokens)}}, changes)
        return InProcess(tmp_path / "runs", GPT2, config)

    return make


def assert_same_weights(one, other):
    torch.testing.assert_close(weights_of(one), weights_of(other), rtol=0, atol=0)


@pytest.mark.parametrize("source", mostly_slow(["run", "checkpoint", "model_dir", "own model_dir"]))
def test_restoring_everything_continues_bit_for_bit(tmp_path, new_run, source):
    model_dir = str(tmp_path / "copy")
    unbroken, first = new_run({}).train().run, new_run({"train.model_dir": model_dir}).train(stop_at=10).run
    places = {"run": first.folder, "checkpoint": str(checkpoints.choose(first, "last").path)}
    settings = {
        "train.init_from": places.get(source, model_dir),
        "train.restore": "everything",
        "train.steps": 20,
        "train.count_from_restored": True,
        "train.model_dir": model_dir if source == "own model_dir" else None,
    }
    second = new_run(settings).train(stop_at=15).train().run
    assert steps_saved(second)[-1] == 30
    assert_same_weights(second, unbroken)
    assert untimed(second) == [row for row in untimed(unbroken) if row["step"] > 10]
    assert bool(list(tmp_path.glob("copy/*/step-00000030"))) == (source == "own model_dir")


def test_restoring_weights_starts_the_step_and_the_optimizer_afresh(tmp_path, new_run):
    first = new_run({"train.model_dir": str(tmp_path / "copy")}).train(stop_at=10).run
    second = new_run({"train.init_from": str(tmp_path / "copy")}).train(stop_at=1)
    assert steps_saved(second.run) == [1]
    assert_same_weights(second.run, first)  # the warm-up begins again, at a rate of 0
    assert {int(state["step"]) for state in second.training.trainer.optimizer.state.values()} == {1}


def test_a_tensorflow_checkpoint_gives_tensorflows_logits_and_next_adam_step(from_tensorflow):
    optim = {"optim.epsilon": 1e-3, "optim.epsilon_style": "tensorflow"}
    training = from_tensorflow(FILES / "gpt2", optim).train(stop_at=1).training
    trainer = training.trainer
    assert training.progress.step == 1
    logits = trainer.model.logits(torch.tensor([EXPECTED["ids"]]))[0]
    torch.testing.assert_close(logits, torch.tensor(EXPECTED["logits"]))
    logits.square().mean().backward()
    for group in trainer.optimizer.param_groups:
        group["lr"] = 0.01
    trainer.optimizer.step()
    after = ((name, torch.tensor(values)) for name, values in EXPECTED["after_another_step"].items())
    for name, weight in from_hugging_face(after, tied=True):
        torch.testing.assert_close(trainer.model.get_parameter(name).detach(), weight)


def test_adafactors_rows_and_columns_follow_the_transposed_matrices(tmp_path, from_tensorflow):
    shutil.copytree(FILES / "gpt2", folder := tmp_path / "tf")
    bundle = Bundle(folder / "model.ckpt")
    variables = {name: bundle.read(name) for name in bundle.shapes if "Adam" not in name}
    for name, weight in list(variables.items()):
        if name.startswith("model/"):
            shapes = [weight.shape] if weight.ndim == 1 else [weight.shape[:-1], weight.shape[-1:]]
            slots = zip(("Adafactor", "Adafactor_1"), shapes, strict=False)
            variables |= {f"{name}/{slot}": torch.rand(shape) for slot, shape in slots}
    rewrite(folder, variables)
    trainer = from_tensorflow(folder, {"optim.name": "adafactor"}).train(stop_at=1).training.trainer
    checkpoint, name = OpenAICheckpoint(folder), "h.1.attn.c_proj.weight"  # square, so no shape tells
    theirs, ours = checkpoint.weight(name), trainer.model.blocks[1].attention.out.weight
    reference = Adafactor([theirs], trainer.recipe.config.optim.lr)
    reference.state[theirs] = checkpoint.optimizer_state(name)
    theirs.grad = torch.randn(4, 4)
    ours.grad = theirs.grad.T.contiguous()
    reference.step()
    trainer.optimizer.step()
    torch.testing.assert_close(ours.detach().T, theirs, rtol=0, atol=1e-6)
    with pytest.raises(UserError, match="trained with adafactor, so adamw cannot"):
        from_tensorflow(folder, {}).train()


def test_an_openai_folder_brings_its_tokenizer_and_needs_its_heads(tmp_path):
    shutil.copytree(FILES / "gpt2", folder := tmp_path / "tf")
    (folder / "encoder.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2}))
    (folder / "vocab.bpe").write_text("#version: 0.2\na b\n")
    assert starting_from(folder).tokenizer.encode("aba").tolist() == [2, 0]
    (folder / "hparams.json").unlink()
    with pytest.raises(UserError, match=r"Set model\.heads"):
        starting_from(folder)
    assert starting_from(folder, **{"model.heads": 2}).architecture.heads == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("empty", [], "empty) is an empty folder"),
        ("tf", ["--restore_trainable_variables", "true"], "tf) has model.context=5 model.layers=2"),
        (
            "hf",
            ["--n_layer=2", "--n_embd=24", "--n_head=3", "--n_ctx=32", "--n_vocab=600"],
            "hf) holds only weights",
        ),
    ],
)
def test_a_source_that_will_not_do_is_named_and_makes_no_run(runyard, source, flags, message):
    (runyard.project / "empty").mkdir()
    shutil.copytree(FILES / "gpt2", runyard.project / "tf")
    saved_by_transformers(runyard.project / "hf")
    runyard.write("book.txt", prose())
    words = ["--dataset", "book.txt", "--restore_dir", source, *flags]
    assert message in runyard.refuses("run", "--recipe", "gpt2", "--", *words)


def exported(run, folder):
    export.handle(
        {
            "run": run.folder,
            "at": "last",
            "adapter": False,
            "recipe": "gpt2",
            "folder": str(folder),
            "config": run.record().job.config,
        }
    )
    return folder


@pytest.mark.parametrize(("tokenizer", "tied"), [("chars", True), ("bytes", False), ("bpe", True)])
def test_transformers_and_runyard_load_an_export(tmp_path, new_run, tokenizer, tied):
    trained = new_run(
        {"data.tokenizer": tokenizer, "model.tie_embeddings": tied, "train.precision": "fp32"}
    ).train()
    folder, text = exported(trained.run, tmp_path / "out"), "the fox.\n é"
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    their_tokenizer, again = transformers.AutoTokenizer.from_pretrained(folder), starting_from(folder)
    ids = their_tokenizer(text, return_tensors="pt").input_ids[:, -8:]
    for ours in (trained.training.recipe.tokenizer, again.tokenizer):
        assert their_tokenizer(text).input_ids == ours.encode(text).tolist()
    assert their_tokenizer.decode(their_tokenizer("the fox.\n").input_ids) == "the fox.\n"
    logits = trained.training.trainer.model.eval().logits(ids)
    torch.testing.assert_close(theirs(ids).logits, logits)
    torch.testing.assert_close(initial_model(again).logits(ids), logits, rtol=0, atol=0)


@pytest.mark.slow
def test_a_modern_block_is_exported_in_runyards_form_and_scored_by_stride(runyard):
    runyard("run", tiny_job(runyard, {"model.positions": "rotary", "train.steps": 2}))
    assert "GPT-2 has no model.positions=rotary" in runyard("export", 1, "out").stderr
    folder = runyard.project / "out"
    assert {file.name for file in folder.iterdir()} == {"model.safetensors", "assets.json", tokenizers.FILE}
    loaded = dict(initial_model(starting_from(folder)).named_parameters())
    torch.testing.assert_close(loaded, weights_of(stored(runyard, 1)), rtol=0, atol=0)
    assert "not an empty folder" in runyard.refuses("export", 1, "out")
    runyard.write("other.txt", "the quick brown fox jumps")
    assert runyard.json("eval", 1, "data.valid=other.txt", "--stride", 8)["valid/tokens"] == 21
