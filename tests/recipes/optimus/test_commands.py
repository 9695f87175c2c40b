"""The optimus recipe through the real command line."""

import itertools
import subprocess
import sys

import pytest
from recipes.optimus.tiny_vae import sentences

from runyard.base.errors import UserError
from runyard.recipes import config_class
from runyard.recipes.optimus.flags import FLAGS
from runyard.spec.flag_table import Original
from runyard.spec.values import flatten

GRID = list(itertools.product([0.25, 1.0], [0.01, 0.05, 0.25, 0.5, 1]))


@pytest.fixture
def original(shared):
    return shared / "formats/originals/train_vae_snli.yaml"


@pytest.mark.slow
def test_the_original_file_plans_ten_full_size_trials(runyard, original):
    result = runyard("plan", original, "--recipe", "optimus")
    for flag in ("--use_philly", "--per_gpu_eval_batch_size", "--output_dir", "--overwrite_output_dir"):
        assert f"{flag} has no effect" in result.stderr
    configs = [flatten(job["config"]) for job in runyard.json("plan", original, "--recipe", "optimus")]
    assert [(config["model.beta"], config["model.dim_target_kl"]) for config in configs] == GRID
    expected = {
        "model.encoder": "bert-base-cased",
        "model.decoder": "gpt2",
        "model.latent_size": 32,
        "model.ratio_zero": 0.5,
        "model.ratio_increase": 0.25,
        "model.cycles": 1,
        "train.epochs": 20,
        "train.batch_size": 40,
        "train.seed": 42,
        "train.checkpoint_every": 2000,
        "train.log_every": 100,
        "optim.lr": 5e-5,
        "optim.schedule": "linear",
        "optim.clip": 1,
        "optim.epsilon_style": "tensorflow",
        "data.max_words": 100,
        "data.shuffle": False,
    }
    for config in configs:
        assert {key: config[key] for key in expected} == expected
        assert config["data.train"].endswith("/data/datasets/snli_data/train.txt")
        assert config["data.valid"].endswith("/data/datasets/snli_data/test.txt")


@pytest.mark.slow
def test_the_original_files_ten_trials_run_at_a_tiny_size_and_are_ranked(runyard, original):
    runyard.write("train.txt", sentences(200))
    runyard.write("valid.txt", sentences(4, seed=1))
    size = ["model.layers=1", "model.width=16", "model.heads=2", "train.epochs=2", "optim.lr=0.01"]
    data = ["data.train=train.txt", "data.valid=valid.txt", "resources.cpus=1"]
    printed = runyard(
        "run", original, "--recipe", "optimus", *size, *data, env={"HF_HUB_OFFLINE": "1"}
    ).stdout
    runs = runyard.json("ls")
    assert (
        sorted((run["config"]["model"]["beta"], run["config"]["model"]["dim_target_kl"]) for run in runs)
        == GRID
    )
    assert len({run["metrics"]["valid/elbo"] for run in runs}) > 5
    assert "lowest valid/loss first" in printed
    table = [line.split() for line in printed.splitlines()[-10:]]
    assert [(row[0], row[-2]) for row in table] == [(str(rank), "done") for rank in range(1, 11)]
    elbos = {str(run["id"]): run["metrics"]["valid/elbo"] for run in runs}
    assert [elbos[row[-1]] for row in table] == sorted(elbos.values())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--do_train", {"train.epochs": 1, "train.batch_size": 4, "model.dim_target_kl": 3}),
        ("--do_train --num_train_epochs 2.9", {"train.epochs": 2, "data.max_words": None}),
        ("--do_train --max_steps 7", {"train.steps": 7, "train.epochs": None}),
        ("--do_eval --eval_data_file v", {"train.steps": 0, "data.valid": "v"}),
        ("--do_train --eval_data_file v", {"data.valid": None, "data.valid_fraction": 0}),
        ("--do_train --gradient_accumulation_steps 3", {"train.batch_size": 12, "train.micro_batch_size": 4}),
        (
            "--do_train --dataset Yelp --latent_as_gpt_emb 0",
            {"data.labelled": True, "model.latent_as_embedding": False},
        ),
        ("--do_train --evaluate_during_training --no_cuda", {"train.eval_every": 50, "train.device": "cpu"}),
    ],
)
def test_flags(flags, expected):
    config = FLAGS(Original(flags=flags.split())).config
    assert {key: config.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--beta 1", "neither --do_train nor --do_eval"),
        ("--do_train --mlm", "--mlm cannot be honoured"),
        ("--do_train --encoder_model_type roberta", "the recipe takes bert"),
        ("--do_train --num_train_epochs 0.5", "whole epochs"),
        ("--do_train --block_size many", "--block_size cannot be many"),
    ],
)
def test_flags_that_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        FLAGS(Original(flags=flags.split()))


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (" \n\t\none two three\n", ["data.max_words=2"], "no usable line: 2 empty, 1 with more than 2 words"),
        ("fine\n", ["model.heads=3"], "must be a multiple of model.heads=3"),
        (
            "fine\n",
            ["model.latent_as_memory=false", "model.latent_as_embedding=false"],
            "never see the latent",
        ),
    ],
)
def test_bad_input_gets_one_message_and_no_run(runyard, text, words, message):
    (runyard.project / "train.txt").write_text(text)
    assert message in runyard.refuses("run", "optimus-tiny", "data.train=train.txt", *words)


def test_configs_flags_and_preparing_need_no_torch(runyard):
    path = runyard.write("train.txt", sentences())
    script = f"""if True:
        import sys
        import runyard.recipes.optimus.config, runyard.recipes.optimus.flags
        assert "numpy" not in sys.modules
        from runyard.worker.prepare import handle
        configs = [{{"data": {{"train": "{path}"}}}}]
        print(handle({{"recipe": "optimus", "configs": configs, "held": [{{}}], "run": None}}))
        assert "torch" not in sys.modules
    """
    assert "sha256:" in subprocess.check_output([sys.executable, "-c", script], env=runyard.env, text=True)


@pytest.mark.parametrize("name", ["optimus-tiny", "optimus-snli"])
def test_each_examples_complete_config_validates_back_to_itself(runyard, name):
    config = runyard.json("plan", name)[0]["config"]
    assert config_class("optimus").model_validate(config).model_dump(mode="json") == config
