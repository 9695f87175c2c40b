"""From files to ids and starting vectors."""

import gzip
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recipes.umt.toy import binarize, prepared, save_as_original, sentences, write_lines

from runyard.base.errors import UserError
from runyard.recipes.umt import alignment
from runyard.recipes.umt.scores import tokenized_bleu
from runyard.recipes.umt.texts import SPECIAL_TOKENS, UNKNOWN, Sentences
from runyard.recipes.umt.words import join_words, split_words
from runyard.train.engine.trainer import initial_model

SEPARATE = {"model.share_embeddings": False, "model.share_output": False}
PARALLEL = {"data.parallel": {"en-fr": {"train": "pairs.XX"}}, "embeddings.method": "random"}


def refusal(changes=None):
    with pytest.raises(UserError) as caught:
        prepared(changes)
    return str(caught.value)


def used_lines(recipe, objective):
    data = recipe.training_sets[objective]
    return [
        [" ".join(recipe.vocabulary.words(ids, text.language)) for ids in side(range(len(data)))]
        for text, side in zip(data.texts, (data.sources, data.targets), strict=False)
    ]


@pytest.mark.parametrize(
    ("language", "text", "words"),
    [
        (
            "en",
            'The man\'s T-shirt (red) says "no", at $3.50!',
            'The man \'s T-shirt ( red ) says " no " , at $ 3.50 !',
        ),
        ("fr", "L'homme qu'on voit, est-ce lui ?", "L' homme qu' on voit , est-ce lui ?"),
        ("de", "Er sagt „geht's“ und wartet...", "Er sagt „ geht's “ und wartet ..."),
        ("hi", "नमस्ते दुनिया", "नमस्ते दुनिया"),
        ("zh", "你好。", "你 好 。"),
    ],
)
def test_words_are_split_and_joined_again(language, text, words):
    assert split_words(text, language) == words.split()
    assert join_words(words.split(), language) == text


@given(st.lists(st.lists(st.integers(0, 3))), st.lists(st.lists(st.integers(0, 99)), min_size=4, max_size=4))
def test_spelling_arrays_equals_spelling_lists(lines, spellings):
    spelled = Sentences.of(lines).spelled(Sentences.of(spellings))
    expected = [[piece for word in line for piece in spellings[word]] for line in lines]
    assert [spelled[line] for line in range(len(spelled))] == expected


def test_byte_pairs_are_joint_repeatable_and_spell_new_words(corpus):
    changes = {"data.tokenizer": "auto", "data.merges": 25, "embeddings.method": "random"}
    recipe = prepared(changes)
    vocabulary = recipe.vocabulary
    assert vocabulary.tokens["en"] == vocabulary.tokens["fr"]
    assert used_lines(recipe, "fr-fr") == [Path("train.fr").read_text().splitlines()]
    ids = vocabulary.encode("the fishman", "en")
    assert (vocabulary.words(ids, "en"), vocabulary.continuing("en")[ids[1]]) == (["the", "fishman"], True)
    assert UNKNOWN in vocabulary.encode("the ψ", "en")
    for _ in range(3):
        shutil.rmtree("cache")
        assert prepared(changes).vocabulary == vocabulary


def test_text_that_is_in_pieces_stays_as_it_is(corpus):
    for name in ("train.en", "train.fr"):
        write_lines(corpus / name, [["un@@", "happy", "cat's", "<pad>"], ["happy", "cat's"]] * 5)
    recipe = prepared({"data.tokenizer": "auto", "embeddings.method": "random"})
    assert recipe.vocabulary.tokens["en"][14:] == ["cat's", "happy", "un@@"]
    assert recipe.training_sets["en-en"].sources([0]) == [[16, 15, 14, UNKNOWN]]
    assert (
        recipe.vocabulary.encode("unhappy", "en") == recipe.vocabulary.encode("un@@ happy", "en") == [16, 15]
    )
    write_lines(corpus / "train.fr", [["raw"]])
    assert "train.en is split into pieces already, but train.fr" in refusal({"data.tokenizer": "auto"})


def test_lower_cased_words_get_their_capitals_back(corpus):
    write_lines(corpus / "train.en", [["The", "dog", "saw", "Rex", "."], ["Dog", "and", "the", "Rex"]] * 3)
    vocabulary = prepared({"data.lowercase": True, "embeddings.method": "random"}).vocabulary
    words = vocabulary.words(vocabulary.encode("REX saw the DOG and rex.", "en"), "en")
    assert words == "rex saw the dog and rex .".split()
    assert vocabulary.detokenize(words[2:], "en") == "The dog and Rex."


def test_limits_on_vocabulary_length_and_count(corpus):
    write_lines(corpus / "train.en", [["a"] * 9, [], ["a", "b"], ["a", "c", "b"], ["d"]])
    changes = {
        "data.max_length": 6,
        "data.max_mono": 2,
        "data.max_vocab": 16,
        "data.test": "test.XX",
        **SEPARATE,
    }
    recipe = prepared({"embeddings.method": "random", **changes})
    assert used_lines(recipe, "en-en") == [["a b", "a <unk> b"]]
    lengths = {
        name: [len(words) for words in sentences(size, "en", name)]
        for name, size in (("valid", 6), ("test", 5))
    }
    assert max(lengths["test"]) > 6
    assert (recipe.size("valid"), recipe.size("test")) == (2 * lengths["valid"].count(6), 10)


def test_without_validation_files_lines_are_held_back_from_all_over_the_text_or_its_end(corpus):
    settings = {"data.valid": None, "decode.round_trips": True, "embeddings.method": "random"}
    recipe = prepared(settings)
    held = sorted(recipe.evaluation_sets["valid"]["en", "fr", "en"].lines)
    assert len(held) == 6 and held[0] < 30 < held[-1]
    for name in ("en-en", "fr-fr"):
        assert sorted([*recipe.training_sets[name].lines, *held]) == list(range(60))
    recipe = prepared(settings | {"data.valid_from": "end"})
    assert recipe.training_sets["en-en"].lines.tolist() == list(range(54))
    assert sorted(recipe.evaluation_sets["valid"]["en", "fr", "en"].lines) == list(range(54, 60))
    assert recipe.metric == "loss"


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(" ", "\u2028", 1).replace(" ", "\u00a0", 1).rstrip().encode(),
        lambda text: (text + "\n \n").encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_parallel_text_as_people_save_it(corpus, saved):
    expected = used_lines(prepared(PARALLEL), "en-fr")
    Path("pairs.fr").write_bytes(saved(Path("pairs.fr").read_text()))
    assert used_lines(prepared(PARALLEL), "en-fr") == expected


def test_a_folder_may_have_xx_in_its_name(corpus):
    os.symlink(corpus, corpus / "aXXb")
    assert prepared({"data.train": f"{corpus}/aXXb/train.XX"}).size("train") == 60


def test_a_blank_line_takes_its_partner_with_it(corpus, capsys):
    english, french = used_lines(prepared(PARALLEL), "en-fr")
    Path("pairs.fr").write_text("\n".join(["", *french[1:]]))
    assert used_lines(prepared(PARALLEL), "fr-en") == [french[1:], english[1:]]
    assert capsys.readouterr().err.count("left out 1 line") == 1


def test_parallel_files_that_do_not_line_up_are_refused(corpus):
    chooser = random.Random(0)
    lines = [["word"] * chooser.randint(3, 25) for _ in range(800)]
    write_lines(corpus / "pairs.en", lines)
    write_lines(corpus / "pairs.fr", lines[:-1])
    assert "(--para_dataset): pairs.en has 800 lines and pairs.fr has 799" in refusal(PARALLEL)
    write_lines(corpus / "pairs.fr", [*lines[:400], *lines[401:], ["word"]])
    assert "do not line up: from about line 401" in refusal(PARALLEL)
    assert "do not line up: from about line 401" in refusal({"data.valid": "pairs.XX"})
    assert prepared({**PARALLEL, "data.check_alignment": False}).size("train") == 800
    write_lines(corpus / "pairs.fr", [["mot"] * (len(words) + chooser.randint(-2, 4)) for words in lines])
    assert prepared(PARALLEL).size("train") == 800


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (b"", {}, "train.fr is empty"),
        (b" \n\n", SEPARATE, "no word of the training text in fr"),
        (b" \n\n", {}, "there are no sentences in train.fr"),
        (b"un\nd\xe9j\xe0\n", {}, "train.fr:2: byte 0xe9"),
        (b"un", {"data.max_length": 2}, "is longer than data.max_length (--max_len), 2"),
        (b"un", {"data.langs": "en,it"}, "train.it does not exist"),
        (b"un", {"data.train": None}, "Add data.train=train.XX"),
        (b"un", {"embeddings.files": "absent.vec"}, "instead, give `--pretrained_emb aligned`"),
    ],
)
def test_unusable_text_is_named(corpus, content, changes, message):
    Path("train.fr").write_bytes(content)
    assert message in refusal(changes)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_binarized_files_are_checked_and_run_no_code(corpus):
    changes = {"data.train": "XX.pth", "data.tokenizer": "auto", "embeddings.method": "random"}
    for language, tokens in (("en", ["b", "a"]), ("fr", ["a", "b"])):
        binarize(corpus / f"{language}.pth", [["a", "z"], [], ["b"]], tokens)
    assert "different dictionaries, but model.share_embeddings (--share_lang_emb)" in refusal(changes)
    changes |= SEPARATE
    assert prepared(changes).training_sets["en-en"].sources([0, 1]) == [[15, UNKNOWN], [14]]
    assert "needs data.tokenizer=pieces" in refusal({**changes, "data.tokenizer": "bpe"})

    path, words = corpus / "fr.pth", [*SPECIAL_TOKENS, "a"]
    path.write_bytes(path.read_bytes()[:-20])
    assert "fr.pth is cut off or damaged" in refusal(changes)
    torch.save(Trap(), path)
    assert "fr.pth is refused: loading it would run code" in refusal(changes)
    assert not Path("sprung").exists()
    torch.save(torch.zeros(3), path)
    assert "is not a binarized corpus" in refusal(changes)
    save_as_original(path, words, sentences=torch.tensor([15, -1]), positions=torch.tensor([[0, 1]]))
    assert "ids that are not in its dictionary" in refusal(changes)
    save_as_original(path, words, sentences=torch.tensor([14, -1]), positions=torch.tensor([[0, 5]]))
    assert "positions do not match" in refusal(changes)


VECTORS = "3 4\ndog 1 2 3 4 \nCat 5 6 7 8\ncat 0.5 0 0 -1e-1\n"


@pytest.mark.parametrize("output", [True, False])
def test_vectors_go_into_the_tables_unchanged(corpus, output):
    write_lines(corpus / "train.en", [["Dog", "Cat", "cat", "other"]])
    Path("a.vec").write_text(VECTORS)
    save_as_original(corpus / "b.pth", ["aol"], vectors=torch.full((1, 4), 9.0))
    recipe = prepared(
        {"embeddings": {"files": "a.vec,b.pth", "output": output}, "model.width": 4, **SEPARATE}
    )
    model, ids = initial_model(recipe), recipe.vocabulary.encode("Dog Cat cat other", "en")
    expected = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8], [0.5, 0, 0, -0.1]])
    tables = (model.encoder.tables[0], model.decoder.tables[0], model.output(0).table)
    assert [torch.equal(table.weight[ids[:3]], expected) for table in tables] == [True, True, output]
    assert tables[0].weight[ids[3]].all()
    assert model.encoder.tables[1].weight[recipe.vocabulary.encode("aol", "fr")].tolist() == [[9] * 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VECTORS.replace("3 4\n", "3 300\n"), "has 300 dimensions, but model.width (--emb_dim) is 4"),
        (VECTORS.replace("3 4\n", "9 4\n"), "has 3 vectors, but its first line says 9"),
        (VECTORS[:-7], "a.vec:4: 3 fields follow the word"),
        (VECTORS.replace("0.5", "0,5"), "a.vec:4: the vector of 'cat' has something that is not a number"),
        (VECTORS.replace("0.5", "nan"), "not finite"),
        ("zebra 1 2 3 4\n", "none of the vocabulary's words"),
    ],
)
def test_a_wrong_vector_file_is_named(corpus, text, message):
    Path("a.vec").write_text(text)
    assert message in refusal({"embeddings.files": "a.vec", "model.width": 4})


@pytest.mark.parametrize("method", ["aligned", "joint"])
@pytest.mark.parametrize("sharing", [{}, SEPARATE])
def test_learned_vectors_are_repeatable_cached_and_follow_the_text(corpus, monkeypatch, method, sharing):
    def table(changes=None):
        recipe = prepared(
            {"data.langs": "de,en,fr", "embeddings.method": method, **sharing, **(changes or {})}
        )
        return initial_model(recipe).encoder.tables[2].weight[recipe.vocabulary.encode("aol thu .", "fr")]

    first = table()
    torch.testing.assert_close(first.norm(dim=1), torch.ones(3))
    with monkeypatch.context() as patched:
        patched.setattr(alignment, "_reduce", None)
        assert torch.equal(table({"train.seed": 5}), first)
    shutil.rmtree("cache")
    assert torch.equal(table(), first)
    write_lines(corpus / "train.fr", sentences(60, "fr", "other"))
    assert not torch.equal(table(), first)


@pytest.mark.slow
def test_word_by_word_bleu_on_multi30k_with_no_dictionary(shared, tmp_path):
    folder = shared / "data/multi30k"
    for language, half in (("en", slice(14_500)), ("fr", slice(14_500, None))):
        lines = gzip.decompress((folder / f"train.{language}.gz").read_bytes()).splitlines(keepends=True)
        (tmp_path / f"train.{language}").write_bytes(b"".join(lines[half]))
    data = {"data.valid": f"{folder}/val.XX.gz", "data.lowercase": True, "data.min_count": 2}
    recipe = prepared({**data, **SEPARATE, "model.width": 128, "objectives.pivot.word_by_word_steps": 1})
    for (source, target), least in {("en", "fr"): 11, ("fr", "en"): 15}.items():
        valid, lexicon = (
            recipe.evaluation_sets["valid"][source, target],
            recipe.lexicons[f"{source}-{target}"],
        )
        translated = [
            recipe.vocabulary.words(lexicon[np.array(ids)], target) for ids in valid.sources(range(1014))
        ]
        references = [[word.lower() for word in valid.texts[1].words_of(line)] for line in valid.lines]
        assert tokenized_bleu(translated, references) > least
