"""What a model starts from: word vectors, learned or read, and the word-by-word translations they imply."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.files import find_files, fingerprint
from runyard.data.token_cache import cache_entry
from runyard.recipes.umt import alignment
from runyard.recipes.umt.alignment import Contexts, Matrix, Words
from runyard.recipes.umt.config import UMTConfig
from runyard.recipes.umt.consistency import named
from runyard.recipes.umt.texts import UNKNOWN, Integers, Sentences, Text, joined_corpus
from runyard.recipes.umt.vector_files import read_vectors
from runyard.recipes.umt.vocabulary import Vocabulary

_FILE = "arrays.safetensors"


@dataclass(frozen=True)
class StartingPoint:
    counts: dict[str, Integers]  # by language, of each id
    vectors: dict[str, Matrix]  # by language, (V, width); a row of zeros has no vector. Empty if random
    lexicons: dict[str, Integers]  # by direction, such as en-fr: each id's translation. Empty if not needed


def vector_paths(config: UMTConfig) -> list[Path]:
    key, paths = named("embeddings.files"), []
    for pattern in config.embeddings.files:
        try:
            found = find_files(key, [pattern])
        except UserError as error:
            raise UserError(
                f"{error} To learn the embeddings from the text instead, give `--pretrained_emb aligned`."
            ) from None
        if len(found) > 1:
            raise UserError(f"{key}: {pattern} matches {len(found)} files; name one.")
        paths += found
    return paths


def starting_point(config: UMTConfig, vocabulary: Vocabulary, texts: Sequence[Text]) -> StartingPoint:
    languages, paths = config.data.langs, vector_paths(config)
    needs_lexicons = config.objectives.pivot.word_by_word_steps > 0

    def fill(draft: Path) -> None:
        corpora = {
            language: [vocabulary.encode_text(text) for text in texts if text.language == language]
            for language in languages
        }
        counts = {language: _counts(corpora[language], vocabulary, language) for language in languages}
        arrays: dict[str, Integers | Matrix] = {
            f"counts/{language}": counts[language] for language in languages
        }
        if not config.embeddings.are_random:
            words = {
                language: Words.counted(vocabulary.tokens[language], counts[language])
                for language in languages
            }
            if lacking := [language for language in languages if not len(words[language].ids)]:
                raise UserError(
                    f"{named('data.langs')} has {lacking[0]}, but there is no training text in that language."
                )
            vectors = (
                _read(config, vocabulary, paths) if paths else _learn(config, vocabulary, corpora, words)
            )
            for source, target in itertools.permutations(languages, 2) if needs_lexicons else ():
                arrays[f"lexicons/{source}-{target}"] = _lexicon(source, target, words, vectors)
            if config.model.share_embeddings and not paths:
                weighted = np.sum([vectors[name] * counts[name][:, None] for name in languages], 0)
                vectors = dict.fromkeys(languages, alignment.unit(weighted.astype(np.float32)))
            arrays |= {f"vectors/{language}": vectors[language] for language in languages}
        save_file(arrays, draft / _FILE)

    corpus, layout = joined_corpus(texts)
    origin = fingerprint(paths) if paths else config.embeddings.method or "aligned"
    options = (origin, languages, config.model.width, config.model.share_embeddings, needs_lexicons)
    arrays = load_file(
        cache_entry("tokenizers", corpus, f"umt vectors {layout} {vocabulary.digest} {options}", fill) / _FILE
    )
    counts, vectors, lexicons = (
        {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(kind)}
        for kind in ("counts", "vectors", "lexicons")
    )
    return StartingPoint(counts, vectors, lexicons)


def _counts(corpora: Sequence[Sentences], vocabulary: Vocabulary, language: str) -> Integers:
    size = len(vocabulary.tokens[language])
    return sum((corpus.counts(size) for corpus in corpora), np.zeros(size, int))


def _read(config: UMTConfig, vocabulary: Vocabulary, paths: Sequence[Path]) -> dict[str, Matrix]:
    vectors: dict[str, Matrix] = {}
    for language, path in zip(config.data.langs, itertools.cycle(paths)):
        if config.model.share_embeddings and vectors:
            vectors[language] = vectors[config.data.langs[0]]
            continue
        tokens = vocabulary.tokens[language]
        vectors[language] = read_vectors(path, tokens, config.model.width, config.data.encoding)
        notice(f"{path} has vectors for {vectors[language].any(1).sum():,} of {len(tokens):,} tokens.")
    return vectors


def _learn(
    config: UMTConfig,
    vocabulary: Vocabulary,
    corpora: Mapping[str, Sequence[Sentences]],
    words: Mapping[str, Words],
) -> dict[str, Matrix]:
    notice("Learning cross-lingual embeddings; later runs will reuse the result.")
    width, languages = config.model.width, config.data.langs
    if config.embeddings.method == "joint":
        found = _joint(vocabulary, corpora, words, width)
    else:
        contexts = [Contexts(words[name], corpora[name], len(vocabulary.tokens[name])) for name in languages]
        found = alignment.aligned_vectors(contexts, width)
    # Spread over every coordinate, as position signals are, even if the text gave fewer dimensions.
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((width, width)))[0]
    vectors = {}
    for language, rows in zip(languages, found, strict=True):
        vectors[language] = np.zeros((len(vocabulary.tokens[language]), width), np.float32)
        vectors[language][words[language].ids] = rows @ rotation[: rows.shape[1]]
    return vectors


def _joint(
    vocabulary: Vocabulary, corpora: Mapping[str, Sequence[Sentences]], words: Mapping[str, Words], width: int
) -> list[Matrix]:
    """The rows of each language's words, from one table over all of their strings."""
    tokens = list(dict.fromkeys(token for language in corpora for token in vocabulary.tokens[language]))
    numbers = {token: number for number, token in enumerate(tokens)}
    renumbered = [
        corpus.spelled(Sentences.of([numbers[token]] for token in vocabulary.tokens[language]))
        for language in corpora
        for corpus in corpora[language]
    ]
    counts = np.sum([corpus.counts(len(tokens)) for corpus in renumbered], 0)
    everything = Words.counted(tokens, counts)
    table = alignment.joint_vectors(Contexts(everything, renumbered, len(tokens)), width)
    ranks = {string: rank for rank, string in enumerate(everything.strings)}
    return [table[[ranks[string] for string in words[language].strings]] for language in corpora]


def _lexicon(source: str, target: str, words: Mapping[str, Words], vectors: Mapping[str, Matrix]) -> Integers:
    ours, theirs = words[source], words[target]
    lexicon = np.full(len(vectors[source]), UNKNOWN, np.int32)
    lexicon[ours.ids] = alignment.translations(
        ours, vectors[source][ours.ids], theirs, vectors[target][theirs.ids]
    )
    return lexicon
