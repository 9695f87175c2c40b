"""What `sample` does with a small model that has really learned its eight sentences."""

import numpy as np
import pytest
import yaml
from recipes.optimus.tiny_vae import tiny_config
from train.training import stored

from runyard.base.errors import UserError
from runyard.recipes.optimus import latent_space
from runyard.recipes.optimus.options import LatentOptions
from runyard.recipes.optimus.recipe import OptimusRecipe
from runyard.store import checkpoints
from runyard.train.engine.trainer import initial_model
from runyard.train.setup import open_recipe

from support import Runyard

pytestmark = pytest.mark.slow  # they share a trained model

KNOWN = [
    "a dog runs .",
    "one old man sings loudly",
    "children are swimming",
    "my cat ate some fish today",
    "nobody came home",
    "rain fell on every roof !",
    "she reads long books",
    "two girls sleep in the park",
]
FIRST, LAST = KNOWN[0], KNOWN[-1]
SETTINGS = {
    "model": {"layers": 1, "width": 32, "heads": 2, "latent_size": 8, "dropout": 0, "dim_target_kl": 3},
    "train": {"steps": 250, "batch_size": 16, "precision": "fp32"},
    "optim": {"lr": 0.005, "name": "muon"},
    "data.vocab_size": 400,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    runyard = Runyard(folder, folder / "cache")
    config = tiny_config(runyard.project, SETTINGS, "\n".join(KNOWN * 20).encode())
    runyard.write(
        "job.yaml", yaml.safe_dump({"recipe": "optimus", "config": config, "resources": {"cpus": 1}})
    )
    runyard("run", "job.yaml")
    (runyard.project / "sentences.txt").rename(runyard.project / "moved.txt")
    runyard.write("known.txt", "\n".join(KNOWN))
    yield runyard
    runyard.close()


@pytest.fixture(scope="module")
def sample(trained):
    """The command's work, without starting a process for each call."""
    run = stored(trained, 1)
    recipe = open_recipe(OptimusRecipe, run.record().job.config, checkpoints.choose(run, "last"))
    model = initial_model(recipe).eval()
    return lambda *words: recipe.sample(model, LatentOptions.parse([*map(str, words)], trained.project))


def test_the_command_reconstructs_a_pipe_and_encodes_a_file_without_the_data(trained, sample):
    assert trained("sample", 1, "--input", "-", input="\n".join(KNOWN)).stdout.splitlines() == KNOWN
    trained("sample", 1, "--input", "known.txt", "--encode", "--out", "codes.npy")
    codes = np.load(trained.project / "codes.npy")
    assert (codes.shape, codes.dtype) == ((8, 8), np.float32)
    np.testing.assert_allclose(codes, [sample("--prompt", line, "--encode")[0] for line in KNOWN], atol=1e-5)
    assert "--steps has no effect on reconstruction" in trained.refuses(
        "sample", 1, "--prompt", "a", "--steps", 3
    )


def test_the_model_is_evaluated_and_built_on(trained):
    found = trained.json("eval", 1, "data.valid=known.txt", "eval.draws=20")
    assert found["valid/elbo"] == pytest.approx(found["valid/nll"] + found["valid/kl"])
    assert found["valid/nll_own_code"] < 0.5 < 5 < found["valid/nll_other_code"]
    assert found["valid/au"] >= 4
    start = [
        "--recipe",
        "optimus",
        "train.init_from=1",
        "train.steps=0",
        "data.valid=known.txt",
        "eval.draws=20",
    ]
    assert "model.latent_size=32, but train.init_from" in trained.refuses("run", *start)
    trained("run", *start, "model.latent_size=8", "train.precision=fp32", "resources.cpus=1")
    assert trained.json("show", 2)["metrics"]["valid/elbo"] == pytest.approx(found["valid/elbo"], rel=1e-5)


def test_interpolation_runs_from_one_sentence_to_the_other(sample):
    path = sample("--prompt", FIRST, "--to", LAST)
    assert (len(path), path[:2], path[-2:]) == (11, [FIRST] * 2, [LAST] * 2)
    assert sample("--prompt", FIRST, "--to", LAST, "--steps", 2) == path[::5]


def test_an_analogy_adds_a_difference_of_codes(sample):
    words = ["--prompt", FIRST, "--minus", FIRST, "--plus", LAST]
    assert sample(*words) == [LAST]
    path = sample("--prompt", FIRST, "--to", LAST)
    assert [sample(*words, "--degree", step / 10)[0] for step in range(11)] == path


def test_draws_from_the_prior_follow_the_seed_and_not_the_batch(sample, monkeypatch):
    draws = sample("--count", 40, "--temperature", 1)
    assert len(set(draws) & set(KNOWN)) >= 4
    assert sample("--count", 40, "--temperature", 1, "--seed", 1) != draws
    monkeypatch.setattr(latent_space, "_BATCH_SIZE", 3)
    assert sample("--count", 10, "--temperature", 1) == draws[:10]


def test_length_and_temperature(sample):
    assert sample("--prompt", LAST, "--length", 2) == ["two girls"]
    wild = sample("--prompt", FIRST, "--count", 30, "--temperature", 50, "--length", 60)
    assert len(set(wild)) == 30
    assert not any(marker in "".join(wild) for marker in ("\n", "<BOS>", "<PAD>", "<EOS>"))


def test_empty_and_over_long_lines_keep_their_rows_and_are_reported(trained, sample, capsys):
    (trained.project / "odd.txt").write_text(f"{FIRST}\n\n{'dog ' * 600}\n{LAST}\n")
    found = sample("--input", "odd.txt")
    assert (len(found), found[0], found[3]) == (4, FIRST, LAST)
    said = capsys.readouterr().err
    assert "has 1 empty line" in said
    assert "cut 1 sentence to the encoder's 512 tokens" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--to", "a"], "interpolation needs --prompt"),
        (["--prompt", " "], "--prompt is empty"),
        (["--prompt", "a", "--input", "known.txt"], "keep one"),
        (["--prompt", "a", "--minus", "b"], "both --minus and --plus"),
        (["--prompt", "a", "--encode", "--top-k", 3], "--top-k has no effect on encoding"),
        (["--prompt", "a", "--encode", "--out", "codes.csv"], "must end in .npy"),
        (["--prompt", "a", "--encode", "--out", "absent/codes.npy"], "cannot write"),
        (["--degree", 2], "--degree has no effect on draws from the prior"),
        (["--input", "absent.txt"], "cannot read"),
        (["--input", "blank.txt"], "no usable line"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_options_that_do_not_fit_are_refused(trained, sample, words, message):
    (trained.project / "blank.txt").write_text(" \n\n")
    with pytest.raises(UserError, match=message):
        sample(*words)
