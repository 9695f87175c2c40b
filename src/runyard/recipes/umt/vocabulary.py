"""From words to a model's ids and back: casing, byte-pair pieces, and each language's dictionary."""

import functools
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from runyard.base.errors import UserError
from runyard.data.token_cache import cache_entry
from runyard.recipes.umt.config import UMTConfig
from runyard.recipes.umt.consistency import named
from runyard.recipes.umt.texts import SPECIAL_TOKENS, UNKNOWN, Sentences, Text, is_binarized, joined_corpus
from runyard.recipes.umt.words import CONTINUES, join_pieces, join_words, split_words

FILE = "vocabulary.json"

# A symbol of its own, since the library's end-of-word suffix makes its merges differ from run to run.
_WORD_END = " "
_MOST_REPEATS = 1000  # of a word in one string for the trainer
_UNKNOWN_SYMBOL = "\n"


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    kind: str  # as `data.tokenizer` names it
    lowercase: bool
    merges: str | None  # a model of the `tokenizers` library
    tokens: dict[str, list[str]]  # by language, in the order of their ids
    casing: dict[str, dict[str, str]]  # by language: the words that are usually not in lower case
    capitalized: list[str]  # the languages whose sentences began with a capital before they were lower-cased

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_bytes()))

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(self._json)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._json.encode()).hexdigest()

    def encode_text(self, text: Text) -> Sentences:
        def fill(draft: Path) -> None:
            ids = self._ids[text.language]
            if is_binarized(text.corpus):
                spellings = [[ids.get(word, UNKNOWN)] for word in text.words]
            else:
                spellings = [self._encode_word(word, text.language) for word in text.words]
            text.sentences.spelled(Sentences.of(spellings)).save(draft)

        return Sentences.load(
            cache_entry("tokens", text.corpus, f"umt ids {text.language} {self.digest}", fill)
        )

    def encode(self, sentence: str, language: str) -> list[int]:
        is_split = self.kind == "pieces" and f"{CONTINUES} " in sentence
        words = sentence.split() if is_split else split_words(sentence, language)
        return [number for word in words for number in self._encode_word(word, language)]

    def words(self, ids: Sequence[int], language: str) -> list[str]:
        return join_pieces([self.tokens[language][number] for number in ids])

    def detokenize(self, words: Sequence[str], language: str) -> str:
        """Ordinary text. What was lower-cased gets its usual capitals back."""
        text = join_words([self.casing[language].get(word, word) for word in words], language)
        return text[:1].upper() + text[1:] if language in self.capitalized else text

    def continuing(self, language: str) -> NDArray[np.bool_]:
        """For each id, whether its word goes on in the next piece."""
        return np.array([token.endswith(CONTINUES) for token in self.tokens[language]])

    def pieces(self, word: str) -> list[str]:
        word = word.lower() if self.lowercase else word
        if self.merges is None:
            return [word]
        parts = [part.value for part in self._merger.tokenize(word + _WORD_END) if part.value != _WORD_END]
        return [part + CONTINUES for part in parts[:-1]] + [parts[-1].removesuffix(_WORD_END)]

    def _encode_word(self, word: str, language: str) -> list[int]:
        ids = self._ids[language]
        if self.kind == "words":
            return [ids.get(self.pieces(word)[0], UNKNOWN)]
        return [number for piece in self.pieces(word) for number in _longest_pieces(piece, ids)]

    @functools.cached_property
    def _ids(self) -> dict[str, dict[str, int]]:
        """Without the special tokens, so that a `<pad>` in a text is never taken for one."""
        first = len(SPECIAL_TOKENS)
        return {
            language: {token: number for number, token in enumerate(tokens[first:], first)}
            for language, tokens in self.tokens.items()
        }

    @functools.cached_property
    def _merger(self) -> tokenizers.models.Model:
        return tokenizers.Tokenizer.from_str(self.merges or "").model

    @functools.cached_property
    def _json(self) -> str:
        return json.dumps({field.name: getattr(self, field.name) for field in fields(self)})


def fit_vocabulary(config: UMTConfig, kind: str, texts: Sequence[Text]) -> Vocabulary:
    data, joint = config.data, config.model.share_embeddings

    def fill(draft: Path) -> None:
        counts = {language: _word_counts(texts, language) for language in data.langs}
        merges = None
        if kind == "bpe":
            merges = _learn_merges(sum(counts.values(), Counter[str]()), data.merges, data.lowercase)
        splitter = Vocabulary(
            kind=kind, lowercase=data.lowercase, merges=merges, tokens={}, casing={}, capitalized=[]
        )
        tokens: dict[str, list[str]] = {}
        for group in [data.langs] if joint else [[language] for language in data.langs]:
            found = _given_tokens([text for text in texts if text.language in group])
            found = found or _counted_tokens(
                [counts[language] for language in group], splitter, data.min_count
            )
            if len(found) == len(SPECIAL_TOKENS):
                raise UserError(
                    f"no word of the training text in {' or '.join(group)} occurs "
                    f"data.min_count={data.min_count} times. Each of {named('data.langs')} needs some."
                )
            tokens |= dict.fromkeys(group, found[: data.max_vocab])
        cased = {
            language: _usual_casing(texts if data.lowercase else [], language) for language in data.langs
        }
        casing = {language: forms for language, (forms, _) in cased.items()}
        capitalized = [language for language, (_, has_capitals) in cased.items() if has_capitals]
        replace(splitter, tokens=tokens, casing=casing, capitalized=capitalized).save(draft)

    corpus, layout = joined_corpus(texts)
    options = (kind, joint, data.langs, data.merges, data.lowercase, data.min_count, data.max_vocab)
    return Vocabulary.load(cache_entry("tokenizers", corpus, f"umt {layout} {options}", fill) / FILE)


def _longest_pieces(piece: str, ids: dict[str, int]) -> list[int]:
    """A piece that the dictionary lacks is spelled with the longest ones that it has, or else is unknown."""
    found = []
    while piece not in ids:
        letters = len(piece.removesuffix(CONTINUES))
        size = next(
            (size for size in range(min(letters - 1, 50), 0, -1) if piece[:size] + CONTINUES in ids), 0
        )
        if not size:
            return [UNKNOWN]
        found.append(ids[piece[:size] + CONTINUES])
        piece = piece[size:]
    return [*found, ids[piece]]


def _word_counts(texts: Sequence[Text], language: str) -> Counter[str]:
    counts = Counter[str]()
    for text in texts:
        if text.language == language:
            counts.update(dict(zip(text.words, text.sentences.counts(len(text.words)).tolist(), strict=True)))
    return counts


def _learn_merges(counts: Counter[str], merges: int, lowercase: bool) -> str:
    words = [(word.lower() if lowercase else word, count) for word, count in counts.items()]
    repeated = (
        f"{word}{_WORD_END}" * min(_MOST_REPEATS, count - done)
        for word, count in words
        for done in range(0, count, _MOST_REPEATS)
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token=_UNKNOWN_SYMBOL))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(_WORD_END, "merged_with_previous")
    symbols = len({letter for word, _ in words for letter in word} | {_WORD_END, _UNKNOWN_SYMBOL})
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=symbols + merges, min_frequency=2, special_tokens=[_UNKNOWN_SYMBOL], show_progress=False
    )
    tokenizer.train_from_iterator(repeated, trainer)
    return tokenizer.to_str()


def _given_tokens(texts: Sequence[Text]) -> list[str]:
    """The dictionary that came with `.pth` files, if there are any."""
    binarized = [text for text in texts if is_binarized(text.corpus)]
    for first, text in ((binarized[0], text) for text in binarized[1:]):
        if text.words != first.words:
            shared = named("model.share_embeddings") if text.language != first.language else text.language
            raise UserError(
                f"{first.corpus.name} and {text.corpus.name} have different dictionaries, "
                f"but {shared} needs one."
            )
    return binarized[0].words if binarized else []


def _counted_tokens(word_counts: Sequence[Counter[str]], splitter: Vocabulary, least: int) -> list[str]:
    counts = Counter[str]()
    for word, count in sum(word_counts, Counter[str]()).items():
        for piece in splitter.pieces(word):
            counts[piece] += count
    kept = [piece for piece, count in counts.items() if count >= least and piece not in SPECIAL_TOKENS]
    return [*SPECIAL_TOKENS, *sorted(kept, key=lambda piece: (-counts[piece], piece))]


def _usual_casing(texts: Sequence[Text], language: str) -> tuple[dict[str, str], bool]:
    """Each word's commonest form inside a sentence, and whether most sentences begin with a capital."""
    forms: defaultdict[str, Counter[str]] = defaultdict(Counter)
    capitals = 0
    for text in (text for text in texts if text.language == language):
        sentences, size = text.sentences, len(text.words)
        first = np.bincount(sentences.ids[sentences.offsets[:-1][sentences.lengths > 0]], minlength=size)
        for word, inside, opening in zip(text.words, sentences.counts(size) - first, first, strict=True):
            forms[word.lower()][word] += inside
            capitals += opening * (word[0].isupper() - word[0].islower())
    usual = {word: counts.most_common(1)[0] for word, counts in forms.items()}
    casing = {word: form for word, (form, count) in usual.items() if count and form != word}
    return casing, capitals > 0
