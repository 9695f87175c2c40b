"""main_gpt2.py's flags and params files, and the reference values of its training."""

import json

import pytest
import torch
from train.training import GPT2

from runyard.base.errors import UserError
from runyard.optim.schedules import rate_factor
from runyard.plan.planner import Invocation, make_plan
from runyard.recipes.gpt2.config import GPT2Config
from runyard.recipes.gpt2.model import build
from runyard.spec.values import flatten
from runyard.train.optimizers import build_optimizer, parameter_groups


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planned(*flags):
    """The config by dotted key, and the notes."""
    plan = make_plan(Invocation(spec=None, command=list(map(str, flags)), recipe="gpt2"), None)
    return flatten(plan.jobs[0].config), "\n".join(plan.notes)


def configured(*flags):
    plan = make_plan(Invocation(spec=None, command=list(flags), recipe="gpt2"), None)
    return GPT2Config.model_validate(plan.jobs[0].config)


def test_run_sh_is_planned_without_being_run(runyard, shared):
    result = runyard("plan", "--json", shared / "formats/originals/run.sh", "--recipe", "gpt2")
    (job,) = json.loads(result.stdout)
    expected = {
        "train.batch_size": 128,
        "train.micro_batch_size": 1,
        "train.init_from": "gs://danbooru-euw4a/models/gpt-2/117M",
        "train.restore": "weights",
        "train.model_dir": "gs://danbooru-euw4a/runs/gpt-2/run0-117m-tensorflow",
        "data.train": "gs://dota-euw4a/data/tensorflow.tok16",
        "optim.clip": None,
    }
    assert expected.items() <= flatten(job["config"]).items()
    assert job["estimate"]["parameters"] == 124_439_808
    assert "keeps the global batch of 128 by accumulating" in result.stderr


@pytest.mark.parametrize(
    ("name", "original", "steps"),
    [
        ("117M", "runs 507,450 steps", 500_000),
        ("1.5B", "runs 1,038,820 steps", 300_000),
        ("1558M", "never", 300_000),
    ],
)
def test_built_in_params_equal_the_files_and_skip_the_idle_steps(shared, name, original, steps):
    config, notes = planned("--params", f"{name}.json")
    from_file, _ = planned("--params", shared / f"facts/params/ml-notes/{name}.json")
    unused = {"optim.epsilon"} if name == "1558M" else set()  # by Adafactor
    assert {key for key in config if config[key] != from_file[key]} == unused
    assert (config["train.batch_size"], config["train.steps"]) == (8, steps)
    assert "built-in" in notes
    assert f"The original {original}" in notes


@pytest.mark.parametrize("name", ["117M", "345M", "1.5B", "PrettyBig"])
def test_connorjls_files_give_the_global_batch(shared, name):
    file = shared / f"facts/params/ConnorJL-GPT2/{name}.json"
    (config, notes), params = planned("--params", file, "--num_cores", 8), json.loads(file.read_bytes())
    pairs = {
        "train.batch_size": "train_batch_size",
        "train.steps": "max_steps",
        "train.eval_every": "train_steps",
        "model.layers": "n_layer",
        "model.attention_dropout": "attn_dropout",
        "model.residual_dropout": "res_dropout",
        "optim.warmup_steps": "warmup_steps",
    }
    assert {key: config[key] for key in pairs} == {key: params[theirs] for key, theirs in pairs.items()}
    assert config["train.micro_batch_size"] == params["train_batch_size"] // 8
    assert "data_path has no effect" in notes


def test_a_file_wins_over_the_built_in_and_a_flag_over_the_file(tmp_path):
    params = {
        "n_layer": 3,
        "batch_per_core": 2,
        "train_steps": "45",
        "memory_saving_gradients": True,
        "lr": 1,
    }
    (tmp_path / "117M.json").write_text(json.dumps(params), encoding="utf-16")
    config, notes = planned(
        "--params", "117M.json", "--lr", 0.5, "--dataset", "gs://b/x*.tfrecords,gs://b/y*"
    )
    assert (config["model.layers"], config["optim.lr"], config["optim.schedule"]) == (3, 0.5, "constant")
    assert (config["train.batch_size"], config["train.steps"]) == (16, 60)
    assert config["train.activation_checkpointing"]
    assert config["data.train"] == ["gs://b/x*.tfrecords", "gs://b/y*"]
    assert "built-in" not in notes
    assert planned("--batch_size_per_core", 3)[0]["train.batch_size"] == 24


@pytest.mark.parametrize(
    ("flag", "restore"),
    [
        ("", "everything"),
        ("--restore_trainable_variables false", "everything"),
        ("--restore_trainable_variables true", "weights"),
        ("--restore_trainable_variables", "weights"),
    ],
)
def test_what_is_restored(flag, restore):
    assert planned("--restore_dir", "gs://b/old", *flag.split())[0]["train.restore"] == restore


@pytest.mark.parametrize(("name", "device"), [("tpu-euw4a-69", "xla"), ("", "auto")])
def test_a_named_tpu_is_this_machines(name, device):
    assert planned("--tpu", name)[0]["train.device"] == device


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, ["--params", "1.5B_adam.json"], "no file .*1.5B_adam.json. The built-in names are 117M.json"),
        (None, ["--params", "gs://b/117M.json"], "not a URL"),
        (None, ["--num_cores", "0"], "--num_cores cannot be 0"),
        (None, ["--restore_trainable_variables", "true"], "needs --restore_dir"),
        (None, ["--export_dataset", "out"], "needs --dataset"),
        ('{"n_layer": 2,\n"n_head" 2}', [], r"p\.json:2: not valid JSON"),
        ("[1]", [], "one JSON object"),
        ('{"n_layers": 2}', [], "n_layers.*Did you mean 'n_layer'"),
        ('{"lr": 1, "lr": 2}', [], "lr twice"),
        ('{"lr": NaN}', [], "lr should be a finite number"),
        ('{"opt_name": "sgd"}', [], "adam, adafactor"),
        ('{"train_steps": -1}', [], "without an end"),
    ],
)
def test_bad_flags_and_params_are_named(tmp_path, content, flags, message):
    if content is not None:
        (tmp_path / "p.json").write_text(content)
    with pytest.raises(UserError, match=message):
        planned(*(flags or ["--params", "p.json"]))


@pytest.mark.parametrize(
    ("name", "parameters", "tensors"),
    [
        ("117M", 124_439_808, 148),
        ("345M", 354_823_168, 292),
        ("774M", 774_030_080, 436),
        ("1558M", 1_557_611_200, 580),
    ],
)
def test_the_examples_have_the_published_sizes(name, parameters, tensors):
    config = GPT2.Config.model_validate(make_plan(Invocation(spec=f"gpt2-{name}"), None).jobs[0].config)
    with torch.device("meta"):
        weights = list(build(config.model.shape(50257), config.model).parameters())
    assert (sum(weight.numel() for weight in weights), len(weights)) == (parameters, tensors)
    assert config.estimate().parameters == parameters


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ([], {0: 2.5e-4, 125_000: 2.133883e-4, 250_000: 1.25e-4, 500_000: 0}),
        (["--warmup_steps", "2000"], {0: 0, 1: 1.25e-7, 1000: 1.25e-4, 2000: 2.5e-4, 251_000: 1.25e-4}),
    ],
)
def test_reference_rates(flags, rates):
    optim = configured("--params", "117M.json", *flags).optim
    factors = (
        rate_factor(optim.schedule, at, warmup=optim.warmup_steps, end=optim.schedule_steps) for at in rates
    )
    assert [optim.lr * factor for factor in factors] == pytest.approx(list(rates.values()), rel=1e-6)


def test_reference_adam_step_decays_a_bias_too():
    optim, layer = configured("--params", "117M.json").optim, torch.nn.Linear(1, 2).double()
    torch.nn.init.ones_(layer.bias).grad = torch.tensor([0.1, 1e-8], dtype=torch.float64)
    groups = parameter_groups(
        layer, {"bias": layer.bias}, lambda _: 1, optim.weight_decay, decay_vectors=optim.decay_vectors
    )
    build_optimizer(optim, [{**group, "lr": optim.lr} for group in groups], "fp32").step()
    assert layer.bias.tolist() == pytest.approx([0.999747500, 0.999937437], abs=1e-9)


def test_reference_initial_weights(monkeypatch):
    config, deviations = configured("--params", "117M.json").model, {}
    monkeypatch.setattr(torch.nn.init, "normal_", lambda weight, std=1: deviations.update({weight: std}))
    with torch.device("meta"):
        model = build(config.shape(50257), config)
    block = model.blocks[5]
    layers = [block.attention.qkv, block.attention.out, block.mlp.up, block.mlp.down, model.embed.positions]
    expected = [7.216878e-4] * 3 + [1.041667e-4, 0.01]
    assert [deviations[layer.weight] for layer in layers] == pytest.approx(expected, rel=1e-6)


def test_uniform_logits_and_the_settings_that_shape_no_tensor():
    sizes = ["--n_layer", "1", "--n_embd", "4", "--n_head", "1", "--only_train_transformer_layers"]
    config = configured(
        *sizes, "--embed_dropout", "0.1", "--attn_dropout", "0.2", "--res_dropout", "0.3"
    ).model
    model = build(config.shape(50257), config).eval()
    (block,) = model.blocks
    assert (model.embed.dropout.p, block.attention.dropout, block.dropout.p) == (0.1, 0.2, 0.3)
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    assert frozen == ["embed.tokens.weight", "embed.positions.weight"]
    model.embed.tokens.weight.zero_()
    loss = model(torch.tensor([[15496]]), torch.tensor([[995]]))["loss"]
    assert loss.item() == pytest.approx(10.824905, abs=1e-5)
