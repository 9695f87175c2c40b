"""Exports, adapters and other models as starting points, and those that must be refused."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from recipes.llm.tiny_llm import (
    BOS,
    END,
    LORA,
    START,
    conversation,
    exported,
    load_plain,
    prepared,
    reopened,
    save_model,
)
from safetensors.torch import load_file, save_file

from runyard.base.errors import UserError
from runyard.recipes.llm.recipe import Asking
from runyard.train.engine.trainer import initial_model

pytestmark = pytest.mark.slow

IDS = torch.tensor([[BOS, START, 5, 6, END, 7]])


@torch.no_grad()
def logits(model):
    if not hasattr(model, "plain"):
        return model(input_ids=IDS).logits
    with model.plain() as plain:
        return logits(plain)


def forget(model):
    model.get_output_embeddings().weight[START:] = 0


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("kind", "options", "changes"),
    [
        ("llama", {}, {}),
        ("llama", {"edit": forget}, LORA),
        ("qwen3", {"edit": forget}, LORA),
        ("gemma3_text", {"edit": forget}, LORA),
        ("gpt2", {"template": None}, LORA),
        ("qwen3_moe", {}, {}),
        ("qwen3_moe", {}, LORA),
        ("mixtral", {"output_router_logits": True}, LORA),
        (
            "llama",
            {},
            {"model.lora": {"rank": 4, "dropout": 0.1, "targets": ["v_proj", "lm_head"]}},
        ),  # tied to its embeddings
        ("llama", {}, {"model.lora": {"rank": 4, "targets": ["embed_tokens", "lm_head"]}}),
    ],
)
def test_an_export_is_the_same_model_in_transformers_and_peft(
    kind, options, changes, new_run, chats, tmp_path
):
    base = save_model(tmp_path / "base", kind, **options)
    trained = new_run({**changes, "train.init_from": base, "train.steps": 2, "model.context": 99}).train()
    recipe, model = reopened(trained)
    assert (logits(model) - logits(load_plain(base))).abs().max() > 0.1
    [answer] = recipe.sample(model, Asking(prompt="Hello", temperature=0, length=8))
    folders = {exported(trained, tmp_path / "merged"): load_plain}
    if changes:
        adapter = exported(trained, tmp_path / "adapter", adapter=True)
        folders[adapter] = lambda folder: peft.PeftModel.from_pretrained(load_plain(base), folder)
    for folder, load in folders.items():
        theirs, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
        torch.testing.assert_close(logits(theirs), logits(model), rtol=1e-4, atol=1e-4)
        inputs = tokenizer.apply_chat_template(
            conversation(["Hello"]), add_generation_prompt=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        assert prompt == recipe.template.prompt_ids(conversation(["Hello"])) and prompt.count(BOS) == 1
        generation = transformers.GenerationConfig.from_pretrained(folder)
        assert generation.eos_token_id == recipe.template.stop_ids
        ids = theirs.generate(**inputs, max_new_tokens=8, eos_token_id=generation.eos_token_id)[
            0, len(prompt) :
        ]
        assert (
            tokenizer.decode([each for each in ids.tolist() if each not in generation.eos_token_id]) == answer
        )
        again = initial_model(prepared(folder, chats, changes))
        torch.testing.assert_close(logits(again), logits(model), rtol=1e-4, atol=1e-4)


def test_an_adapter_for_another_base_is_refused(new_run, chats, tmp_path):
    base = save_model(tmp_path / "base")
    trained = new_run({**LORA, "train.init_from": base, "train.steps": 1}).train()
    adapter, expected = exported(trained, tmp_path / "adapter", adapter=True), logits(reopened(trained)[1])
    moved = shutil.move(base, tmp_path / "moved")
    with pytest.raises(UserError, match=r"is not there.*model\.base="):
        reopened(trained)
    assert torch.equal(logits(reopened(trained, {"model.base": str(moved)})[1]), expected)
    save_model(base, seed=1)
    for attempt in (lambda: reopened(trained), lambda: prepared(adapter, chats, LORA)):
        with pytest.raises(UserError, match="an adapter for another base"):
            attempt()


@pytest.fixture
def foreign(llama, tmp_path):
    """An adapter that PEFT wrote, and its model."""
    config = peft.LoraConfig(r=2, use_rslora=True, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(load_plain(llama), config)
    model.save_pretrained(tmp_path / "foreign")
    return tmp_path / "foreign", model


def test_pefts_own_adapter_is_continued_or_merged(foreign, chats, tmp_path):
    folder, theirs = foreign
    for changes in ({"model.lora": {}}, {}):
        ours = initial_model(prepared(folder, chats, changes))
        torch.testing.assert_close(logits(ours), logits(theirs), rtol=1e-4, atol=1e-4)
    with pytest.raises(UserError, match=r"model\.lora\.rank=4, but .* has model\.lora\.rank=2"):
        prepared(folder, chats, LORA)
    with pytest.raises(UserError, match="an adapter for another base"):
        prepared(folder, chats, {"model.base": save_model(tmp_path / "other", seed=1)})
    edit_json(folder / "adapter_config.json", use_dora=True)
    with pytest.raises(UserError, match="use_dora"):
        prepared(folder, chats)


def test_an_adapter_with_a_missing_or_an_unused_tensor_is_refused(foreign, chats):
    tensors = load_file(file := foreign[0] / "adapter_model.safetensors")
    name, tensor = tensors.popitem()
    unused = {name: tensor, name.replace("layers.", "layers.9"): tensor.clone()}
    for extra, message in (({}, "it lacks"), (unused, "has no tensor")):
        save_file(tensors | extra, file.with_name("new"))
        file.with_name("new").replace(file)
        with pytest.raises(UserError, match=message):
            prepared(foreign[0], chats, {"model.lora": {}})


def test_a_models_own_code_runs_only_if_asked_for(new_run, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, mark = tmp_path / "custom", tmp_path / "ran"
    save_model(folder)
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    edit_json(
        folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    prepared(folder, chats)  # transformers has code of its own for a Llama
    edit_json(folder / "config.json", model_type="own")
    with pytest.raises(UserError, match=r"model\.trust_remote_code=true"):
        prepared(folder, chats)
    assert not mark.exists()
    trained = new_run(
        {"train.init_from": str(folder), "model.trust_remote_code": True, "train.steps": 1}
    ).train()
    assert mark.exists() and type(reopened(trained)[1].model).__name__ == "Model"
    with pytest.raises(UserError, match=r"model\.trust_remote_code=true"):
        reopened(trained, {"model.trust_remote_code": False})


def test_what_cannot_be_trained_is_refused_with_the_reason(llama, chats, tmp_path):
    with pytest.raises(UserError, match="no layer named qproj"):
        prepared(llama, chats, {"model.lora": {"targets": ["v_proj", "qproj"]}})
    folder = shutil.copytree(llama, tmp_path / "model")
    tensors = load_file(f"{llama}/model.safetensors")
    for changed, message in (
        ({name: tensors[name] for name in tensors if name != "model.norm.weight"}, "lacks the tensor"),
        (tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1}, "tie_word_embeddings"),
    ):
        save_file(changed, folder / "model.safetensors")
        with pytest.raises(UserError, match=message):
            prepared(folder, chats)
    for changes, message in (
        ({"model_type": "bert"}, "not a causal"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
    ):
        edit_json(folder / "config.json", **changes)
        with pytest.raises(UserError, match=message):
            prepared(folder, chats)
