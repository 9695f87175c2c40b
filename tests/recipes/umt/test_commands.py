"""The recipe through the real command line."""

import json
import shutil

import numpy as np
import pytest
import yaml
from recipes.umt.toy import (
    LANGUAGES,
    ONE_LAYER,
    README,
    THREE_LANGUAGES,
    binarize,
    cipher,
    sentences,
    tiny_config,
    write_corpus,
)
from train.training import ending, stored

from runyard.recipes import config_class

TINY = "--emb_dim 8 --transformer_ffn_emb_dim 16 --batch_size 4 --epoch_size 30 --max_epoch 2".split()


def write_originals_files(folder):
    """Every file that the logged command lines name."""
    tokens = sorted(
        {word for language in LANGUAGES for words in sentences(99, language, 0) for word in words}
    )
    for language in LANGUAGES:
        for name in (f"all.{language}.tok.60000", f"{language}.train.tok.bpe"):
            binarize(folder / f"data/mono/{name}.pth", sentences(20, language, language), tokens)
        for name in ("newstest2013-ref", "newstest2014-fren-src"):
            binarize(
                folder / f"data/para/dev/{name}.{language}.60000.pth", sentences(3, language, name), tokens
            )
    vectors = np.random.default_rng(0).normal(0, 0.3, (len(tokens), 8))
    lines = [" ".join([token, *map(str, vector)]) for token, vector in zip(tokens, vectors, strict=True)]
    (folder / "data/mono/all.en-fr.60000.vec").write_text("\n".join([f"{len(tokens)} 8", *lines, ""]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "routes"),
    [
        (ONE_LAYER, "en_fr fr_en en_fr_en fr_en_fr"),
        (THREE_LANGUAGES, "en_fr fr_en de_en en_de en_fr_en fr_en_fr de_en_de en_de_en"),
    ],
)
def test_the_logged_command_lines_run_on_the_originals_files(runyard, flags, routes):
    write_originals_files(runyard.project)
    runyard("run", "--recipe", "umt", "resources.cpus=1", "--", *README, *flags, *TINY)
    rows = [row for row in runyard.json("metrics", 1) if "valid/bleu" in row]
    assert [row["step"] for row in rows] == [2, 4]
    for start in ("valid/bleu_", "valid/ppl_", "test/bleu_"):
        assert {name.removeprefix(start) for name in rows[-1] if name.startswith(start)} == set(
            routes.split()
        )


@pytest.mark.slow
def test_the_readme_command_runs_on_raw_text_with_learned_embeddings(runyard):
    write_corpus(runyard.project)
    text = ["--mono_dataset", "en:train.en,,;fr:train.fr,,", "--para_dataset", "en-fr:,valid.XX,test.XX"]
    settings = ["resources.cpus=1", "train.steps=1"]
    result = runyard(
        "run", "--recipe", "umt", *settings, "--", *README, *text, *TINY, "--pretrained_emb", "aligned"
    )
    assert "Learning cross-lingual embeddings" in result.stderr
    assert "--otf_num_processes has no effect" in result.stderr
    assert [row["step"] for row in runyard.json("metrics", 1)] == [1]


@pytest.mark.slow
def test_a_cipher_is_learned_with_no_parallel_data_and_translated_without_the_text(runyard):
    """Only the full stop is common to both, and word by word, adjectives land on the wrong side."""
    write_corpus(runyard.project, train=10_000, valid=60)
    data = ["data.langs=en,fr", "data.train=train.XX", "data.valid=valid.XX", "resources.cpus=1"]
    smaller = ["model.width=32", "model.layers=1", "train.steps=150", "train.batch_size=16", "optim.lr=0.01"]
    runyard("run", "umt-tiny", *data, *smaller)
    logged = runyard.json("show", 1)["metrics"]
    assert min(logged["valid/bleu_en_fr"], logged["valid/bleu_fr_en"]) > 90
    assert "sacreBLEU signature: nrefs:1|case:lc" in runyard("logs", 1).stdout
    for name in ("train.en", "train.fr"):
        (runyard.project / name).unlink()
    shutil.rmtree(runyard.env["RUNYARD_CACHE"])
    other = runyard("eval", 1, "--json", "data.valid=test.XX", "decode.beam_size=2")
    assert json.loads(other.stdout)["valid/bleu"] > 80
    assert "warning" not in other.stderr

    english = "the red man sees the girl."
    french = " ".join(cipher(english.replace(".", " .").split(), "fr")).replace(" .", ".")
    piped = runyard("sample", 1, "--from", "en", "--to", "fr", input=f"{english.upper()}\n\n{english}")
    assert piped.stdout.splitlines() == [french, "", french]
    assert runyard("sample", 1, "--to", "en", "--prompt", french).stdout == english + "\n"
    beamed = ["--input", runyard.write("lines.txt", french), "--beam-size", 3]
    assert runyard.json("sample", 1, "--from", "fr", *beamed) == [english]
    assert "not both" in runyard.refuses("sample", 1, "--prompt", "a", *beamed)


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one(runyard):
    write_corpus(runyard.project)
    job = {"recipe": "umt", "config": tiny_config({"model.dropout": 0.1}), "resources": {"cpus": 1}}
    runyard.write("job.yaml", yaml.safe_dump(job))
    runyard("run", "job.yaml", "train.eval_every=2", "--sweep", "train.steps=2,4")
    runyard("resume", 1, "train.steps=4")
    assert ending(stored(runyard, 1)) == ending(stored(runyard, 2))


@pytest.mark.slow
def test_bad_input_makes_no_run(runyard):
    write_corpus(runyard.project)
    runyard.write("valid.fr", "one line\n")
    assert "valid.fr has 1, so they do not line up" in runyard.refuses(
        "run", "umt-tiny", "data.train=train.XX", "data.valid=valid.XX"
    )
    message = runyard.refuses("run", "--recipe", "umt", "--", *README, "--pivo_directions", "en-de-en")
    assert "--pivo_directions" in message and "--langs" in message


@pytest.mark.parametrize("name", ["umt-tiny", "umt-wmt"])
def test_each_examples_complete_config_validates_back_to_itself(runyard, name):
    config = runyard.json("plan", name, "data.train=a.XX", "data.valid=b.XX")[0]["config"]
    assert config_class("umt").model_validate(config).model_dump(mode="json") == config
