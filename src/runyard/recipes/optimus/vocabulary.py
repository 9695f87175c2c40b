"""The encoder's and the decoder's tokenizers, which put markers around each sentence."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import tokenizers

from runyard.data.bert_tokenizer import read_bert_tokenizer
from runyard.data.tokenizers import Tokenizer, with_markers
from runyard.train.weights.source import Source

ENCODER_MARKERS = ("[CLS]", "[SEP]")
DECODER_MARKERS = ("<PAD>", "<BOS>", "<EOS>")


class Vocabulary:
    """Its file is in the format of the `tokenizers` library, and adds the markers by itself."""

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True  # a marker that is written in a sentence is only text
        self._inner = inner
        self.size: int = inner.get_vocab_size()
        self.start, self.end = inner.encode("").ids

    @classmethod
    def of_byte_pairs(cls, tokenizer: Tokenizer, markers: Sequence[str]) -> Self:
        """`markers` become the last ids, and the last two of them go around a sentence."""
        inner = tokenizers.Tokenizer.from_str(tokenizer.to_json())
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
        inner.add_special_tokens(list(markers))
        return cls(with_markers(inner, *markers[-2:]))

    @classmethod
    def of_bert(cls, source: Source) -> Self:
        return cls(read_bert_tokenizer(source.location, source.name))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(tokenizers.Tokenizer.from_file(str(path)))

    def save(self, path: Path) -> None:
        path.write_text(self._inner.to_str(), encoding="utf-8")

    def digest(self) -> str:
        return hashlib.sha256(self._inner.to_str().encode()).hexdigest()

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._inner.encode_batch_fast(list(sentences))]

    def decode(self, ids: Sequence[int]) -> str:
        """On one line, whatever white space the tokens hold."""
        return " ".join(self._inner.decode(list(ids)).split())

    def never_generated(self) -> list[int]:
        """Every marker but the one that ends a sentence."""
        added = self._inner.get_added_tokens_decoder()
        return [index for index, token in added.items() if token.special and index != self.end]
