"""The recipe through the real command line."""

import re
import shutil

import numpy as np
import pytest
from recipes.umt.toy import (
    LANGUAGES,
    ONE_LAYER,
    README,
    THREE_LANGUAGES,
    binarize,
    sentences,
    write_corpus,
)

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


def test_umt_tiny_trains_is_evaluated_and_translates_without_its_data(runyard):
    write_corpus(runyard.project, train=300)
    data = ["data.langs=en,fr", "data.train=train.XX", "data.valid=valid.XX"]
    runyard(
        "run", "umt-tiny", *data, "model.width=32", "model.layers=1", "train.steps=20", "resources.cpus=1"
    )
    logged = runyard.json("show", 1)["metrics"]
    assert re.search(r"sacreBLEU signature: nrefs:1\|case:lc", runyard("logs", 1).stdout)
    for name in ("train.en", "train.fr"):
        (runyard.project / name).unlink()
    shutil.rmtree(runyard.env["RUNYARD_CACHE"])
    assert runyard.json("eval", 1) == pytest.approx(
        {name: logged[name] for name in logged if "valid/" in name}
    )

    to_french, lines = (
        ["sample", 1, "--from", "en", "--to", "fr"],
        "The red dog sees the cat.\n\nthe man feeds the boy .",
    )
    piped = runyard(*to_french, input=lines).stdout.splitlines()
    assert (len(piped), piped[1]) == (3, "")
    assert piped[0].startswith("aol ")
    assert " ." not in piped[0]
    assert runyard(*to_french, "--prompt", lines.splitlines()[0]).stdout.splitlines() == piped[:1]
    beamed = runyard.json(*to_french, "--input", runyard.write("lines.txt", lines), "--beam-size", 3)
    assert [line[:4] for line in beamed] == ["aol ", "", "aol "]
    assert "en, fr" in runyard.refuses("sample", 1, "--from", "en", "--to", "de", "--prompt", "a")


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
