"""The dalle recipe through the real command line, and Graphcore's file."""

import subprocess
import sys

import pytest
from PIL import Image
from recipes.dalle.test_tokenizers import YOU_TOKEN_TO_ME
from train.training import ending, stored

from runyard.base.errors import UserError
from runyard.nn.models.image_autoencoder import ImageAutoencoder
from runyard.plan.planner import Invocation, make_plan
from runyard.recipes.dalle.image_tokens import ImageTokens
from runyard.recipes.dalle.recipe import DalleRecipe
from runyard.spec.values import flatten
from runyard.store.samples import samples
from runyard.train.device.hardware import Hardware
from runyard.train.engine.trainer import Trainer
from runyard.train.setup import open_recipe

QUICK = [
    *("data.shapes=24", "image_tokenizer.steps=2", "image_tokenizer.width=8", "image_tokenizer.patch=8"),
    *("model.layers=1", "model.width=16", "train.steps=2", "train.batch_size=4", "eval.prompts=2"),
    "resources.cpus=1",
]
LAYERS = [{"r": "axial_row", "c": "axial_col", "f": "full"}[letter] for letter in "rrcrrrcrrrcfrrcf"]


@pytest.fixture
def original(shared):
    return shared / "formats/originals/configs.yml"


def planned(file, name, *overrides, flags=()):
    plan = make_plan(Invocation(str(file), flags, overrides, recipe="dalle", configs=[name]), None)
    return flatten(plan.jobs[0].config), "\n".join(plan.notes), plan.jobs[0]


@pytest.mark.parametrize(
    ("name", "batch", "micro_batch", "vocabulary", "top_k", "stages"),
    [("L16_CLIP_vocab", 15, 1, 49_408, 505, [0, 7, 7, 2]), ("L16", 24, 3, 8192, 92, [0, 6, 6, 4])],
)
def test_the_l16_configs(original, name, batch, micro_batch, vocabulary, top_k, stages):
    config, notes, job = planned(original, name)
    expected = {
        **{"train.batch_size": batch, "train.micro_batch_size": micro_batch, "train.epochs": 200},
        **{"train.seed": 42, "train.checkpoint_every": 5000, "train.eval_every": "epoch"},
        **{"train.precision": "fp16", "train.loss_scale": 16384, "train.weight_rounding": "stochastic"},
        **{"optim.name": "adam", "optim.lr": 3e-4, "optim.epsilon": 1e-6, "optim.clip": None},
        **{"optim.plateau": True, "optim.first_moment": "fp16", "parallel.stages": None},
        **{"model.layers": 16, "model.width": 512, "model.heads": 16, "model.head_size": 64},
        **{"model.attention": LAYERS, "model.sandwich_norm": name != "L16", "model.text_length": 80},
        **{"model.image_loss_weight": 7, "data.truncate_captions": True, "data.vocab_size": vocabulary},
        **{"data.train": str(original.parent / "data/COCO"), "data.image_size": 256, "eval.top_k": top_k},
    }
    assert {key: config[key] for key in expected} == expected
    idle = "dataloader_workers checkpoint_output_dir batches_per_step embedding_serialization_factor"
    for key in [*idle.split(), "enable_half_partials", "ipus_per_replica", "wandb_project_name"]:
        assert f"{key} has no effect" in notes
    assert ("matmul_proportion has no effect" in notes) == (name != "L16")
    assert "unsplit" in notes and f"is missing, so a BPE of {vocabulary:,} tokens" in notes and not job.track
    assert planned(original, name, "resources.processes=4")[0]["parallel.stages"] == stages


@pytest.mark.slow
@pytest.mark.parametrize(("name", "parameters"), [("L16_CLIP_vocab", 135_883_600), ("L16", 93_604_432)])
def test_the_l16_configs_take_a_step_on_coco_at_full_size(original, shared, name, parameters):
    """With one picture, since the whole batch takes minutes on a CPU."""
    changes = [f"input_folder={shared}/data/coco-sample", "batch_size=1", "gradient_accumulation=1"]
    recipe = open_recipe(DalleRecipe, planned(original, name, *changes)[2].config, None)
    shape = {"patch": 16, "codes": 1024, "width": 8, "layers": 0}
    recipe.image_tokens = ImageTokens(
        {"kind": "fsq", "shape": shape}, ImageAutoencoder(**shape).state_dict(), ""
    )
    recipe.prepare()
    trainer = Trainer(recipe, Hardware("cpu", recipe.config.train.precision, 1))
    before = trainer.model.head.image.weight.clone()
    metrics, count = trainer.step(0, 3e-4)
    assert (recipe.size("train"), recipe.size("valid"), count) == (24, 3, 336)
    assert sum(weight.numel() for weight in trainer.model.parameters()) == parameters
    assert 6.5 < metrics["train/loss"] < 8.5 and 0 < metrics["grad_norm"] < 100
    assert (trainer.model.head.image.weight - before).abs().mean().item() == pytest.approx(3e-4, rel=0.5)


def test_the_l16_example_is_the_originals_model(original):
    example = flatten(make_plan(Invocation("dalle-L16"), None).jobs[0].config)
    config = planned(original, "L16")[0]
    same = [key for key in config if key.startswith(("model.", "optim.", "eval.")) and "dropout" not in key]
    assert [key for key in same if config[key] != example[key]] == ["optim.first_moment"]


def test_flags_switch_off_what_the_original_cannot_and_find_its_files(original, tmp_path):
    flags = [
        "--fp16",
        "false",
        "--lr-decay",
        "no",
        "--replication-factor",
        "2",
        "--wandb",
        "--optimizer=AdamW",
    ]
    config, notes, job = planned(original, "L16", "truncate_captions=false", flags=flags)
    keys = ["train.precision", "optim.plateau", "data.truncate_captions", "train.batch_size", "optim.name"]
    assert [config[key] for key in keys] == ["fp32", False, False, 48, "adamw"]
    assert (job.track, job.env) == (["wandb"], {"WANDB_PROJECT": "miniDALL-E"})
    assert "loss_scaling has no effect" in notes and "stochastic_rounding has no effect" in notes
    assert planned(original, "L16", "train.precision=bf16")[0]["train.loss_scale"] == "dynamic"
    (tmp_path / "configs.yml").write_bytes(original.read_bytes())
    (vocabulary := tmp_path / "models/bpe/bpe_yttm_vocab.txt").parent.mkdir(parents=True)
    vocabulary.write_text(YOU_TOKEN_TO_ME)
    config, notes, _ = planned(tmp_path / "configs.yml", "L16", flags=["--vqgan_model_path", "v.ckpt"])
    assert config["data.tokenizer"] == str(vocabulary) and config["image_tokenizer.source"].endswith("v.ckpt")
    assert "is missing" not in notes and "is trained" not in notes


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("attn_types=full,axial", "model.attention.1 should be 'full', 'axial_row'"),
        ("hiden_size=8", "Did you mean '--hidden_size'"),
        ("batch_size=0", "whole number"),
        ("lr_scheduler=multi_step", "takes ReduceLROnPlateau"),
        ("image_tokenizer.codes=1000", "not a power of two"),
        ("data.image_size=100", "must be a multiple of the tokenizer's patch, 16"),
        ("data.valid_fraction=0", "optim.plateau follows valid/loss"),
    ],
)
def test_wrong_settings_are_named(original, override, problem):
    with pytest.raises(UserError, match=problem):
        planned(original, "unit_test", override)


def test_planning_loads_neither_torch_nor_numpy():
    code = "import sys, runyard.recipes.dalle.flags, runyard.recipes.dalle.config; print(*sys.modules)"
    assert not {"torch", "numpy"} & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


@pytest.mark.slow
def test_unit_test_runs_from_the_original_file_and_draws(runyard, original):
    runyard(
        "run",
        original,
        "--config",
        "unit_test",
        "--recipe",
        "dalle",
        "image_tokenizer.steps=2",
        "resources.cpus=1",
    )
    assert "1,273,104 parameters" in runyard("logs", "last").stdout
    metrics = runyard.json("show", "last")["metrics"]
    assert 5 < metrics["valid/loss"] < 7.2 and metrics["valid/prompt_accuracy"] == 0
    assert [sample.name for sample in samples(stored(runyard, 2))] == ["sheet"]
    runyard.write("pictures/a-red-circle-001.png", "mine")
    prompts = ["--prompt", "a red circle|../../up/$(x)\\..", "--prompt", "猫" * 300]
    written = runyard("sample", "last", *prompts, "--count", 1, "--out", "pictures/").stdout.split()
    names = ["a-red-circle-002.png", "up-x-001.png", "picture-001.png", "sheet-001.png"]
    assert written == [str(runyard.project / "pictures" / name) for name in names]
    assert [Image.open(path).size for path in written[:3]] == [(256, 256)] * 3
    assert (runyard.project / "pictures/a-red-circle-001.png").read_text() == "mine"


@pytest.mark.slow
def test_the_image_tokenizer_is_trained_once_for_all_that_can_share_it(runyard):
    def needs(number):
        return stored(runyard, number).record().needs.get("image-tokenizer")

    runyard("run", "dalle-tiny", *QUICK, "--sweep", "train.seed=0,1")
    assert "Skipping 1 job that already succeeded" in runyard("fork", 2).stderr
    assert ending(stored(runyard, 4)) == ending(stored(runyard, 2))
    runyard("fork", 2, "image_tokenizer.codes=16")
    runyard("fork", 6, "image_tokenizer.source=1")
    assert [needs(number) for number in (2, 3, 4, 6, 7)] == [[1], [1], [1], [5], None]
    assert ending(stored(runyard, 7))[1] == ending(stored(runyard, 2))[1] != ending(stored(runyard, 6))[1]
    assert "has image_tokenizer.codes=1024" in runyard.refuses(
        "fork", 2, "--at=2", "image_tokenizer.codes=16"
    )


@pytest.mark.slow
def test_bad_data_makes_neither_run(runyard):
    runyard.write("data/a.png", "junk")
    runyard.write("data/a.txt", "a cat")
    assert "a.png is not a picture" in runyard.refuses("run", "dalle-tiny", "data.train=data")
    assert "data.train is not set" in runyard.refuses("run", "dalle-L16")
    sweep = {"method": "bayes", "max_trials": 6, "metric": "valid/loss"}
    bayes = [f"sweep.{key}={value}" for key, value in sweep.items()]
    message = runyard.refuses("run", "dalle-tiny", *QUICK, *bayes, "--sweep", "image_tokenizer.codes=16,32")
    assert "a Bayesian sweep cannot vary" in message


@pytest.mark.slow
def test_plan_lists_the_tokenizers_job_once_for_the_trials_that_share_it(runyard):
    printed = runyard("plan", "dalle-tiny", "--sweep", "optim.lr=0.1,0.2").stdout
    assert printed.startswith("image-tokenizer (runs first") and printed.count("(runs first") == 1
    assert runyard.json("plan", "dalle-tiny")[0]["prerequisite"]["recipe"] == "image_tokenizer"
    assert "runs first" not in runyard("plan", "dalle-tiny", "image_tokenizer.source=7").stdout
