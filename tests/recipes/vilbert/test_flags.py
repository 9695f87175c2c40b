"""beaker.yml and its Jsonnet as the recipe's settings. Nothing here fetches from anywhere but loopback."""

import json
import shutil

import pytest

from runyard.base import storage
from runyard.base.errors import UserError
from runyard.optim.schedules import rate_factor
from runyard.plan.planner import Invocation, make_plan
from runyard.recipes.vilbert import jsonnet
from runyard.recipes.vilbert.allennlp import overridden
from runyard.spec.values import flatten

JSONNET = "vilbert_vqa_from_huggingface.jsonnet"


@pytest.fixture
def plan(shared, tmp_path, monkeypatch):
    """Plans the original file in a folder that holds a copy of its config."""
    for name in ("beaker.yml", JSONNET):
        shutil.copy(shared / "formats/originals" / name, tmp_path)
    monkeypatch.chdir(tmp_path)

    def planned(*words, config=JSONNET, overrides=None, may_fetch=False):
        typed = [
            f"env.CONFIG={config}",
            *words,
            *([f"env.OVERRIDES={json.dumps(overrides)}"] if overrides else []),
        ]
        invocation = Invocation(
            "beaker.yml", overrides=typed, recipe="vilbert", mounts=["/data/vqa=vqa"], may_fetch=may_fetch
        )
        made = make_plan(invocation, None)
        return flatten(made.jobs[0].config), "\n".join(made.notes)

    return planned


def test_the_original_translates(plan, tmp_path):
    config, notes = plan()
    expected = {
        "train.batch_size": 256,
        "train.micro_batch_size": 64,
        "train.epochs": 50,
        "train.seed": 4,
        "train.eval_every": "epoch",
        "optim.name": "adamw",
        "optim.lr": 4e-5,
        "optim.weight_decay": 0.01,
        "optim.decay_vectors": True,
        "optim.clip": None,
        "optim.schedule_steps": 128_550,
        "optim.groups": [
            {"patterns": [r"^embeddings\.*", r"^encoder\.layers1\..*", r"^t_pooler\."], "lr_multiple": 0.1}
        ],
        "data.train": [f"{tmp_path}/vqa/balanced_real_train", f"{tmp_path}/vqa/balanced_real_val[1000:]"],
        "data.valid": f"{tmp_path}/vqa/balanced_real_val[:1000]",
        "data.images": f"{tmp_path}/vqa/images",
        "data.answers_optional": False,
        "data.skip_unanswerable": True,
        "data.shuffle": True,
        "model.text": "bert-base-uncased",
        "model.image_layers": 6,
        "model.text_coattention": [6, 7, 8, 9, 10, 11],
        "model.fusion": "mul",
        "eval.metric": "fscore",
    }
    assert {key: config[key] for key in expected} == expected
    for key in ("feature_cache_dir", "region_detector", "max_instances_in_memory"):
        assert f"{key} is not followed" in notes
    for key in ("num_workers", "image_feature_dim", "tensorboard_writer"):
        assert f"{key} has no effect here" in notes
    assert "validation_dataset_reader" not in notes and "answer_vocab" not in notes


def test_the_schedule_is_allennlps(plan):
    config, _ = plan()
    shape = {"warmup": config["optim.warmup_steps"], "end": config["optim.schedule_steps"]}
    rates = [
        config["optim.lr"]
        * rate_factor(config["optim.schedule"], update - 1 + config["optim.first_update"], **shape)
        for update in (1, 643, 1286, 2571, 64918, 128550)
    ]
    assert rates == pytest.approx([3.11042e-8, 2e-5, 4e-5, 3.95961e-5, 2e-5, 0], rel=1e-5, abs=0)


def test_overrides_come_after_evaluation_and_recompute_nothing(plan):
    changes = {
        "data_loader.batch_size": 8,
        "trainer": {"optimizer": {"lr": 8e-5}},
        "model.text_biattention_id.0": 5,
    }
    config, notes = plan(
        overrides={**changes, "distributed.cuda_devices": [0, 1], "trainer.patience": "None"}
    )
    assert (config["train.batch_size"], config["optim.warmup_steps"], config["train.epochs"]) == (
        64,
        1286,
        50,
    )
    assert (config["optim.groups"][0]["lr_multiple"], config["model.text_coattention"][:2]) == (0.05, [5, 7])
    assert config["train.seed"] == 2 and config["train.patience"] is None
    assert "runs on 2 devices" in notes


@pytest.mark.parametrize(
    ("changes", "merged"),
    [
        ({"a": {"b": 2}}, {"a": {"b": 2, "c": 1}, "list": [1, {"d": 1}]}),
        ({"a.new.deep": 2}, {"a": {"b": 1, "c": 1, "new": {"deep": 2}}, "list": [1, {"d": 1}]}),
        ({"list.1.e": 2, "list": {"0": 5}}, {"a": {"b": 1, "c": 1}, "list": [5, {"d": 1, "e": 2}]}),
        ({"a": None, "list": [3]}, {"a": None, "list": [3]}),
    ],
)
def test_the_merging_rules(changes, merged):
    assert overridden({"a": {"b": 1, "c": 1}, "list": [1, {"d": 1}]}, changes) == merged


def test_each_optimizer_has_allennlps_default_decay(plan):
    def decay(kind, given=None):
        changes = {"trainer.optimizer": {"type": kind, "weight_decay": given}}
        return plan(overrides=changes)[0]["optim.weight_decay"]

    assert [decay("adamw"), decay("adamw", 0), decay("huggingface_adamw")] == [0.01, 0, 0]


def test_each_seed_changes_the_run(plan):
    seeds = {
        plan(overrides={name: 7})[0]["train.seed"] for name in ("random_seed", "numpy_seed", "pytorch_seed")
    }
    assert len(seeds | {2}) == 4


def test_a_size_for_the_whole_model_replaces_the_configs_narrower_ones(plan):
    config, _ = plan("model.width=32", "model.layers=2", "model.pooled_width=8", "data.answers=mine.txt")
    assert [config[f"model.{key}"] for key in ("image_width", "text_coattention", "pooled_width")] == [
        None,
        None,
        8,
    ]
    assert (config["model.image_heads"], config["data.answers_optional"]) == (8, False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"trainer.num_epoch": 1}, "does not know trainer.num_epoch. Did you mean 'trainer.num_epochs'"),
        ({"dataset_reader.tokenizer.max_length": 9}, "tokenizer.max_length cannot be honoured"),
        ({"validation_dataset_reader.max_instances": 5}, "max_instances cannot be honoured"),
        ({"train_data_path.2": "x"}, "OVERRIDES sets train_data_path.2, but train_data_path is a list of 2"),
        ({"model.type": "nlvr2"}, "model.type cannot be nlvr2"),
        ({"trainer.optimizer.correct_bias": False}, "correct_bias cannot be honoured"),
        ({"trainer.optimizer.parameter_groups": [[["x"], {"eps": 1}]]}, "a group may set lr"),
        ({"trainer.optimizer.parameter_groups": [[["("], {"lr": 1}]]}, "is not a regular expression"),
        ({"model.image_hidden_size": -1}, "from model.image_hidden_size: model.image_width should be"),
    ],
)
def test_what_cannot_be_honoured_is_refused(plan, overrides, message):
    with pytest.raises(UserError, match=message):
        plan(overrides=overrides)


def test_what_only_the_validation_reader_sets_is_reported(plan):
    _, notes = plan(overrides={"validation_dataset_reader.tokenizer.model_name": "x", "test_data_path": "x"})
    assert "validation_dataset_reader.tokenizer.model_name is not followed" in notes
    assert "test_data_path has no effect without evaluate_on_test" in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n  "a": 1,\n  "b" 2\n}', r"Jsonnet error: .*bad.jsonnet:3:"),
        ('{\n  "a":\n    std.max(1, self.absent)\n}', r"field does not exist: absent, at .*bad.jsonnet:3:"),
        ("local f(x) = f(x) + 1;\n{a: f(1)}", "max stack frames"),
        ("[1]", "must give an object"),
    ],
)
def test_jsonnet_errors_name_their_line(plan, tmp_path, text, message):
    (tmp_path / "bad.jsonnet").write_text(text)
    with pytest.raises(UserError, match=message):
        plan(config="bad.jsonnet")


def test_a_config_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(jsonnet, "SECONDS", 0.5)
    with pytest.raises(UserError, match=r"takes over 0\.5 seconds"):
        jsonnet.evaluate(
            "local f(n) = if n == 0 then 1 else f(n - 1) + f(n - 1); f(99)", "slow", {}, may_import=False
        )


def test_a_local_config_imports_and_sees_the_environment_but_for_secrets(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_EPOCHS", "3")
    monkeypatch.setenv("MY_PASSWORD", "3")
    text = f'(import "{JSONNET}") + {{trainer+: {{num_epochs: std.parseInt(std.extVar("MY_EPOCHS"))}}}}'
    (tmp_path / "mine.jsonnet").write_text(text)
    assert plan(config="mine.jsonnet")[0]["train.epochs"] == 3
    (tmp_path / "mine.jsonnet").write_text(text.replace("EPOCHS", "PASSWORD"))
    with pytest.raises(UserError, match="undefined external variable: MY_PASSWORD"):
        plan(config="mine.jsonnet")


@pytest.mark.slow
def test_a_fetched_config_imports_nothing_and_sees_only_the_jobs_variables(plan, site, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIDE", "3")
    for name, value in {
        "declared": 'std.parseInt(std.extVar("DECLARED"))',
        "outside": 'std.parseInt(std.extVar("OUTSIDE"))',
        "import": f'(import "{tmp_path / JSONNET}").numpy_seed',
        "importstr": f'std.length(importstr "{tmp_path / JSONNET}")',
    }.items():
        (site.folder / name).write_text(f"{{trainer: {{num_epochs: {value}}}}}")
    assert plan("env.DECLARED=5", config=f"{site.url}/declared", may_fetch=True)[0]["train.epochs"] == 5
    for name, message in {
        "outside": "undefined external variable: OUTSIDE",
        "import": "a config from a URL may import nothing",
        "importstr": "a config from a URL may import nothing",
        "absent": "there is no such file",
    }.items():
        with pytest.raises(UserError, match=message):
            plan(config=f"{site.url}/{name}", may_fetch=True)


def test_a_plan_fetches_nothing(plan, site):
    assert "`plan` does not fetch" in plan(config=f"{site.url}/{JSONNET}")[1]
    assert site.requests == []


def test_a_mirror_of_github_is_fetched_only_when_it_is_typed(tmp_path, monkeypatch):
    """Storage is replaced, so no request is made."""
    url, asked = f"https://raw.mirror.invalid/owner/repo/{'0' * 40}/a.jsonnet", []
    monkeypatch.setattr(storage, "describe", lambda url: storage.FileInfo(url, 2, ""))
    monkeypatch.setattr(storage, "read", lambda url: asked.append(url) or b"{}")
    task = {"image": {"docker": "x"}, "envVars": [{"name": "CONFIG", "value": url}]}
    (path := tmp_path / "beaker.yml").write_text(json.dumps({"version": "v2", "tasks": [task]}))
    with pytest.raises(UserError, match="third party's mirror"):
        make_plan(Invocation(str(path), recipe="vilbert", may_fetch=True), None)
    assert asked == []
    make_plan(Invocation(str(path), overrides=[f"env.CONFIG={url}"], recipe="vilbert", may_fetch=True), None)
    assert asked == [url]


def test_the_words_of_allennlp_train(plan):
    words = ["allennlp", "train", JSONNET, "-s", "out", "--overrides", '{"trainer.num_epochs": 3}']
    made = make_plan(Invocation(command=words, recipe="vilbert"), None)
    assert made.jobs[0].config["train"]["epochs"] == 3 and "-s has no effect" in "".join(made.notes)


def test_config_is_refused_where_it_would_do_nothing():
    with pytest.raises(UserError, match=r"env\.CONFIG would have no effect"):
        make_plan(Invocation("vilbert-tiny", overrides=["env.CONFIG=a.jsonnet"]), None)
