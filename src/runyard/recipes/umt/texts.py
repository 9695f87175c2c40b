"""A file of sentences as arrays of numbered words, from text or from the original's `.pth`. Cached."""

import array
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from runyard.base.errors import UserError
from runyard.base.text import split_lines
from runyard.data.token_cache import Corpus, cache_entry
from runyard.data.torch_files import load_restricted
from runyard.recipes.umt.consistency import named
from runyard.recipes.umt.directions import EACH_LANGUAGE, Side
from runyard.recipes.umt.words import CONTINUES, split_words

Integers = NDArray[np.integer[Any]]

SPECIAL_TOKENS = ("<s>", "</s>", "<pad>", "<unk>", *(f"<special{number}>" for number in range(10)))
END, PAD, UNKNOWN, BLANK, FIRST_LANGUAGE = 1, 2, 3, 4, 5
DICTIONARY_CLASSES = ("src.data.dictionary.Dictionary", "src.dictionary.Dictionary")  # the second is MUSE's

_CHUNK = 100_000  # sentences that are worked on at a time


@dataclass(frozen=True)
class Sentences:
    ids: Integers  # of all the sentences, one after another
    offsets: Integers  # where each starts, and where the last ends

    @classmethod
    def of(cls, sentences: Iterable[Iterable[int]]) -> Self:
        ids, offsets = array.array("i"), array.array("q", [0])
        for sentence in sentences:
            ids.extend(sentence)
            offsets.append(len(ids))
        return cls(np.asarray(ids), np.asarray(offsets))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(
            *(np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in ("ids", "offsets"))
        )

    def save(self, folder: Path) -> None:
        np.save(folder / "ids.npy", self.ids)
        np.save(folder / "offsets.npy", self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, line: int) -> list[int]:
        return self.ids[self.offsets[line] : self.offsets[line + 1]].tolist()

    @property
    def lengths(self) -> Integers:
        return np.diff(self.offsets)

    def chunks(self) -> Iterator["Sentences"]:
        for start in range(0, len(self), _CHUNK):
            offsets = self.offsets[start : start + _CHUNK + 1]
            yield Sentences(self.ids[offsets[0] : offsets[-1]], offsets - offsets[0])

    def counts(self, size: int) -> Integers:
        return sum((np.bincount(chunk.ids, minlength=size) for chunk in self.chunks()), np.zeros(size, int))

    def spelled(self, spellings: "Sentences") -> "Sentences":
        """With each id replaced by the ids of the spelling that has its number."""
        sizes, ids, lengths = spellings.lengths, [np.zeros(0, np.int32)], [np.zeros(1, np.int64)]
        for chunk in self.chunks():
            starts = np.concatenate([[0], sizes[chunk.ids].cumsum()])
            shifts = np.repeat(spellings.offsets[chunk.ids] - starts[:-1], sizes[chunk.ids])
            ids.append(spellings.ids[np.arange(starts[-1]) + shifts])
            lengths.append(np.diff(starts[chunk.offsets]))
        return Sentences(np.concatenate(ids), np.concatenate(lengths).cumsum())


@dataclass(frozen=True)
class Text:
    """One sentence for each line of the files, blank ones too. Its ids index `words`."""

    corpus: Corpus
    language: str
    words: list[str]
    sentences: Sentences

    def words_of(self, line: int) -> list[str]:
        return [self.words[number] for number in self.sentences[line]]


def find_corpus(side: Side, encoding: str, evaluated: Iterable[Side] = ()) -> Corpus:
    """Without the files of the `evaluated` sides."""
    settings: dict[str, list[str]] = {}
    for each in (side, *evaluated):
        patterns = [_fill_in(path, each.language) if each.is_template else path for path in each.patterns]
        settings.setdefault(named(each.key), []).extend(patterns)
    corpus = Corpus.of_split(named(side.key), settings, encoding)
    if len(corpus.files) > 1 and any(file.suffix == ".pth" for file in corpus.files):
        raise UserError(f"{corpus.key}: a .pth file cannot be joined with other files, as in {corpus.name}.")
    return corpus


def is_binarized(corpus: Corpus) -> bool:
    return corpus.files[0].suffix == ".pth"


def is_in_pieces(corpus: Corpus) -> bool:
    """Whether byte-pair encoding was applied before. A stray `@@` in raw text does not count."""
    if is_binarized(corpus):
        return True
    marked = [f"{CONTINUES} " in line for line in itertools.islice(lines_of(corpus), 2000)]
    return sum(marked) > 0.02 * len(marked)


def lines_of(corpus: Corpus) -> Iterator[str]:
    """Only line feeds and carriage returns end a line: Unicode's other separators occur inside sentences."""
    for document in corpus.documents():
        yield from split_lines(document)


def read_corpus(corpus: Corpus, language: str, *, already_split: bool) -> Text:
    def fill(draft: Path) -> None:
        if is_binarized(corpus):
            words, sentences = _read_binarized(corpus.files[0])
        else:
            numbers: defaultdict[str, int] = defaultdict(itertools.count().__next__)
            lines = (
                line.split() if already_split else split_words(line, language) for line in lines_of(corpus)
            )
            sentences = Sentences.of(map(numbers.__getitem__, line) for line in lines)
            words = list(numbers)
        sentences.save(draft)
        (draft / "words.json").write_text(json.dumps(words))

    entry = cache_entry(
        "tokens", corpus, f"umt words {language} {already_split} {is_binarized(corpus)}", fill
    )
    return Text(corpus, language, json.loads((entry / "words.json").read_text()), Sentences.load(entry))


def joined_corpus(texts: Sequence[Text]) -> tuple[Corpus, str]:
    """For caching work on several texts: all their files, and which text is in which language."""
    files = [file for text in texts for file in text.corpus.files]
    corpus = Corpus.find("the training data", list(map(str, files)), texts[0].corpus.encoding)
    return corpus, repr([(text.language, text.corpus.fingerprint) for text in texts])


def dictionary_words(dictionary: Any) -> list[str]:
    """The words of a pickled `Dictionary`, in the order of their ids."""
    words = [dictionary.id2word[number] for number in range(len(dictionary.id2word))]
    if not all(isinstance(word, str) for word in words):
        raise TypeError("a word is not text")
    return words


def _fill_in(pattern: str, language: str) -> str:
    """A folder that exists keeps its name, even if that happens to hold XX."""
    kept = next((str(folder) for folder in Path(pattern).parents if os.path.isdir(folder)), "")
    kept = kept if pattern.startswith(kept) else ""
    return kept + pattern.removeprefix(kept).replace(EACH_LANGUAGE, language)


def _read_binarized(path: Path) -> tuple[list[str], Sentences]:
    content = load_restricted(path, DICTIONARY_CLASSES)
    try:
        words = dictionary_words(dict(content)["dico"])
        flat, (starts, ends) = content["sentences"].numpy(), content["positions"].numpy().T
        if flat.ndim != 1 or starts.ndim != 1 or flat.dtype.kind != "i" or starts.dtype.kind != "i":
            raise TypeError
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError):
        raise UserError(f"{path} is not a binarized corpus, with dico, sentences and positions.") from None
    if tuple(words[: len(SPECIAL_TOKENS)]) != SPECIAL_TOKENS:
        raise UserError(
            f"{path}: its dictionary does not begin with {', '.join(SPECIAL_TOKENS[:5])} and so on."
        )
    marks = np.flatnonzero(flat == -1)
    if not (np.array_equal(ends, marks) and np.array_equal(starts, np.append(0, marks + 1)[:-1])):
        raise UserError(f"{path} is damaged: its positions do not match the ends of its sentences.")
    ids = flat[flat != -1]
    if ((ids >= len(words)) | ((ids < len(SPECIAL_TOKENS)) & (ids != UNKNOWN))).any():
        raise UserError(f"{path} is damaged: its sentences have ids that are not in its dictionary.")
    return words, Sentences(ids.astype(np.int32), np.append(0, ends - starts).cumsum())
