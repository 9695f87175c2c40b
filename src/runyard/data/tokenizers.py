"""Characters, bytes and any tokenizer of the `tokenizers` library, behind one interface."""

import hashlib
import json
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from runyard.base.errors import UserError
from runyard.data.hub import model_file

Ids = NDArray[np.integer[Any]]

FILE = "tokenizer.json"
OWN_FILE = "runyard-tokenizer.json"  # in an export, whose FILE is for other programs
GPT2 = "openai-community/gpt2"
END_OF_TEXT = "<|endoftext|>"
_ENDS = (END_OF_TEXT, "<|end_of_text|>", "<eos>", "</s>", "[SEP]")  # as model families spell it

# GPT-2's pattern never joins a word to the white space or punctuation after it, so text can be cut there.
_SAFE_CUT = re.compile(r'(?<=\S)[ \n]|(?<=[^\W_])[,.;:!?"。，、]')
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_PIECE_CHARACTERS = 2**14


class Tokenizer(ABC):
    size: int
    separator: int | None = None  # goes between documents
    unknown: int | None = None  # stands for whatever the vocabulary lacks

    @abstractmethod
    def encode(self, text: str) -> Ids: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def to_json(self) -> str:
        """What `load` reads."""

    @abstractmethod
    def portable(self) -> tokenizers.Tokenizer:
        """The same ids from the `tokenizers` library."""

    def encode_stream(self, texts: Iterable[str]) -> Iterator[Ids]:
        """The ids of the joined texts, however they were cut, in bounded memory."""
        return map(self.encode, texts)

    def digest(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(self.to_json(), encoding="utf-8")


class Bytes(Tokenizer):
    size = 256

    def encode(self, text: str) -> Ids:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def to_json(self) -> str:
        return json.dumps({"kind": "bytes"})

    def portable(self) -> tokenizers.Tokenizer:
        # GPT-2 spells a printable byte as itself, and the others as the code points from 256 up.
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        others = iter(letter for letter in letters if ord(letter) >= self.size)
        ids = {chr(byte) if chr(byte) in letters else next(others): byte for byte in range(self.size)}
        return _byte_level(tokenizers.models.BPE(ids, []))


class Characters(Tokenizer):
    """One id for each character of the training text, and a last one for any other."""

    def __init__(self, alphabet: str) -> None:
        self._alphabet = alphabet
        self.unknown = len(alphabet)
        self.size = len(alphabet) + 1
        self._ids = np.full(sys.maxunicode + 1, self.unknown, np.int32)
        self._ids[_code_points(alphabet)] = np.arange(len(alphabet))

    @classmethod
    def fit(cls, texts: Iterable[str]) -> Self:
        seen = np.zeros(sys.maxunicode + 1, bool)
        for text in texts:
            seen[_code_points(text)] = True
        return cls("".join(map(chr, np.flatnonzero(seen))))

    def encode(self, text: str) -> Ids:
        return self._ids[_code_points(text)]

    def decode(self, ids: Sequence[int]) -> str:
        letters = self._alphabet + "\N{REPLACEMENT CHARACTER}"
        return "".join(letters[index] for index in ids)

    def to_json(self) -> str:
        return json.dumps({"kind": "chars", "alphabet": self._alphabet})

    def portable(self) -> tokenizers.Tokenizer:
        ids = {letter: index for index, letter in enumerate([*self._alphabet, "<unk>"])}
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="<unk>"))
        inner.decoder = tokenizers.decoders.Fuse()
        return inner


class Subwords(Tokenizer):
    """Any tokenizer whose file is in the format of the `tokenizers` library."""

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        inner.no_padding()
        inner.no_truncation()
        self._inner = inner
        self.size = inner.get_vocab_size()
        self.separator = next((found for end in _ENDS if (found := inner.token_to_id(end)) is not None), None)

    def encode(self, text: str) -> Ids:
        return np.array(self._inner.encode(text, add_special_tokens=False).ids, np.int32)

    def encode_stream(self, texts: Iterable[str]) -> Iterator[Ids]:
        """Some mark the start of a text, so each piece but the first is read after the word before it."""
        before = ""
        for pieces in _recut(texts, _BETWEEN_WORDS):
            for piece in pieces:
                yield self.encode(before + piece)[len(self.encode(before)) :]
                before = piece[-64:]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def to_json(self) -> str:
        return self._inner.to_str()

    def portable(self) -> tokenizers.Tokenizer:
        return self._inner


class BytePairs(Subwords):
    """GPT-2's kind of tokenizer, whose pieces can be encoded side by side."""

    @classmethod
    def fit(cls, texts: Iterable[str], size: int) -> Self:
        inner = _byte_level(tokenizers.models.BPE())
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        inner.train_from_iterator((piece for pieces in _recut(texts) for piece in pieces), trainer)
        return cls(inner)

    def encode_stream(self, texts: Iterable[str]) -> Iterator[Ids]:
        return map(self._encode_pieces, _recut(texts))

    def _encode_pieces(self, pieces: list[str]) -> Ids:
        encodings = self._inner.encode_batch_fast(pieces, add_special_tokens=False)
        return np.concatenate([np.array(encoding.ids, np.int32) for encoding in encodings])


def load(path: Path) -> Tokenizer:
    try:
        text = path.read_text(encoding="utf-8")
        saved = json.loads(text)
        if saved.get("kind") == "bytes":
            return Bytes()
        if saved.get("kind") == "chars":
            return Characters(saved["alphabet"])
        inner = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exceptions
        raise UserError(f"{path} is not a tokenizer: {error}") from None
    splitter = inner.pre_tokenizer
    is_byte_level = isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel)
    if not is_byte_level or splitter.add_prefix_space or not splitter.use_regex or inner.normalizer:
        return Subwords(inner)
    return BytePairs(inner)


def pretrained(model: str) -> Tokenizer | None:
    """The tokenizer of a checkpoint, a model's folder or a Hugging Face name, if it has one."""
    if (own := Path(model, OWN_FILE)).is_file():
        return load(own)
    if (path := model_file(model, FILE)) is not None:
        return load(path)
    vocabulary, merges = model_file(model, "vocab.json"), model_file(model, "merges.txt")
    if Path(model, "encoder.json").is_file():
        vocabulary, merges = Path(model, "encoder.json"), model_file(model, "vocab.bpe")
    if vocabulary is None or merges is None:
        return None
    try:
        inner = _byte_level(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
    except Exception as error:
        raise UserError(f"{vocabulary} and {merges.name} are not a tokenizer: {error}") from None
    if inner.token_to_id(END_OF_TEXT) is not None:
        inner.add_special_tokens([END_OF_TEXT])
    return BytePairs(inner)


def gpt2() -> Tokenizer:
    if (tokenizer := pretrained(GPT2)) is None:
        raise UserError(f"{GPT2} has no {FILE}.")
    return tokenizer


def _byte_level(model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return inner


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _recut(texts: Iterable[str], safe_cut: re.Pattern[str] = _SAFE_CUT) -> Iterator[list[str]]:
    """The same text as batches of short pieces, cut only where no token can cross."""
    rest = ""
    for text in texts:
        searched, rest = len(rest), rest + text
        pieces, start = [], 0
        while cut := safe_cut.search(rest, max(searched, start + _PIECE_CHARACTERS)):
            pieces.append(rest[start : cut.start()])
            start = cut.start()
        rest = rest[start:]
        if pieces:
            yield pieces
    if rest:
        yield [rest]


def with_markers(inner: tokenizers.Tokenizer, start: str, end: str) -> tokenizers.Tokenizer:
    """Makes it put these two tokens around each text."""
    ids = [(marker, inner.token_to_id(marker)) for marker in (start, end)]
    inner.post_processor = tokenizers.processors.TemplateProcessing(f"{start} $A {end}", special_tokens=ids)
    return inner
