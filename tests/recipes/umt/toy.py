"""A toy language with two ciphers of it, the original's command lines, and its binarized files."""

import random
import sys
import types
from unittest import mock

import torch
from train.training import changed

from runyard.recipes.umt.recipe import UMTRecipe
from runyard.recipes.umt.texts import SPECIAL_TOKENS
from runyard.train.setup import open_recipe

LANGUAGES = ("de", "en", "fr")
README = """--exp_name test --transformer True --n_enc_layers 4 --n_dec_layers 4 --share_enc 3 --share_dec 3
    --share_lang_emb True --share_output_emb True --langs en,fr --n_mono -1
    --mono_dataset en:./data/mono/all.en.tok.60000.pth,,;fr:./data/mono/all.fr.tok.60000.pth,,
    --para_dataset en-fr:,./data/para/dev/newstest2013-ref.XX.60000.pth,./data/para/dev/newstest2014-fren-src.XX.60000.pth
    --mono_directions en,fr --word_shuffle 3 --word_dropout 0.1 --word_blank 0.2
    --pivo_directions fr-en-fr,en-fr-en --pretrained_emb ./data/mono/all.en-fr.60000.vec --pretrained_out True
    --lambda_xe_mono 0:1,100000:0.1,300000:0 --lambda_xe_otfd 1 --otf_num_processes 30
    --otf_sync_params_every 1000 --enc_optimizer adam,lr=0.0001 --epoch_size 500000
    --stopping_criterion bleu_en_fr_valid,10""".split()  # noqa: E501
ONE_LAYER = "--n_enc_layers 1 --n_dec_layers 1 --share_enc 1 --share_dec 1".split()
THREE_LANGUAGES = [
    *("--exp_name", "endefr", "--langs", "de,en,fr", "--mono_directions", "de,en,fr"),
    "--mono_dataset",
    ";".join(f"{language}:./data/mono/{language}.train.tok.bpe.pth,," for language in LANGUAGES),
    "--para_dataset",
    ";".join(
        f"{pair}:,./data/para/dev/newstest2013-ref.XX.60000.pth,./data/para/dev/newstest2014-fren-src.XX.60000.pth"
        for pair in ("en-fr", "de-en")
    ),
    *("--pivo_directions", "fr-en-fr,en-fr-en,de-en-de,en-de-en"),
]

_NOUNS = "man dog girl cat boy horse bird fish".split()
_VERBS = "sees likes feeds chases hears follows".split()
_ADJECTIVES = "red big old wet".split()
_ROTATION = {"en": 0, "fr": 7, "de": 13}


def sentence(chooser):
    """Words differ in how common they are and in their company, which is all that there is to learn from."""

    def pick(words, favourite):
        return chooser.choices(
            words, [(1 + 5 * (at == favourite % len(words))) / (2 + at) for at in range(len(words))]
        )[0]

    def phrase(favourite):
        noun = pick(_NOUNS, favourite)
        return ["the", *[pick(_ADJECTIVES, _NOUNS.index(noun))] * (chooser.random() < 0.5), noun]

    subject = phrase(0)
    verb = pick(_VERBS, _NOUNS.index(subject[-1]))
    return [*subject, verb, *phrase(_VERBS.index(verb) + 2), "."]


def cipher(words, language):
    """No word is spelled alike in two languages, and French has its adjectives after the noun."""
    words = list(words)
    for at in reversed(range(len(words))):
        if language == "fr" and words[at] in _ADJECTIVES:
            words[at : at + 2] = words[at + 1], words[at]
    shift = _ROTATION[language]
    return [
        "".join(chr((ord(letter) - 97 + shift) % 26 + 97) for letter in word) if word != "." else word
        for word in words
    ]


def sentences(count, language, seed):
    chooser = random.Random(seed)
    return [cipher(sentence(chooser), language) for _ in range(count)]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(" ".join(words) + "\n" for words in lines), encoding="utf-8")


def write_corpus(folder, train=60, valid=6):
    """`train.XX` are unrelated. `pairs.XX`, `valid.XX` and `test.XX` are parallel."""
    for language in LANGUAGES:
        write_lines(folder / f"train.{language}", sentences(train, language, language))
        for name, count in (("pairs", 20), ("valid", valid), ("test", 5)):
            write_lines(folder / f"{name}.{language}", sentences(count, language, name))
    return folder


def tiny_config(changes=None):
    config = {
        "data": {"train": "train.XX", "valid": "valid.XX", "tokenizer": "words"},
        "model": {"layers": 1, "width": 16, "heads": 2},
        "train": {"steps": 4, "batch_size": 6, "log_every": 2, "eval_every": None, "precision": "fp32"},
        "optim": {"lr": 0.01},
        "decode": {"round_trips": False},
    }
    return changed(config, changes or {})


def prepared(changes=None):
    recipe = open_recipe(UMTRecipe, tiny_config(changes), None)
    recipe.prepare()
    return recipe


def save_as_original(path, words, **content):
    """With `words` as a pickled `Dictionary` of the original's, in the format of the PyTorch of its time."""
    modules = {name: types.ModuleType(name) for name in ("src", "src.data", "src.data.dictionary")}
    kind = modules["src.data.dictionary"].Dictionary = type(
        "Dictionary", (), {"__module__": "src.data.dictionary"}
    )
    dictionary = kind()
    dictionary.id2word, dictionary.word2id = (
        dict(enumerate(words)),
        {word: at for at, word in enumerate(words)},
    )
    dictionary.bos_index, dictionary.eos_index, dictionary.pad_index, dictionary.unk_index = range(4)
    path.parent.mkdir(parents=True, exist_ok=True)
    is_zip = torch.__version__ >= "2.14"  # later releases may refuse the old format
    with mock.patch.dict(sys.modules, modules):
        torch.save({"dico": dictionary, **content}, path, _use_new_zipfile_serialization=is_zip)


def binarize(path, lines, tokens):
    words, flat, positions = [*SPECIAL_TOKENS, *tokens], [], []
    for line in lines:
        positions.append([len(flat), len(flat) + len(line)])
        flat += [*(words.index(word) if word in words else 3 for word in line), -1]
    save_as_original(
        path, words, sentences=torch.tensor(flat), positions=torch.tensor(positions), unk_words={}
    )
