"""Captions as tokens: by their own BPE, a YouTokenToMe model or CLIP's merges. Loads without torch."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import Regex, models, normalizers, pre_tokenizers

from runyard.base.errors import UserError
from runyard.data.cache import cached_folder
from runyard.data.text import read_text
from runyard.data.tokenizers import FILE, BytePairs

START = 0

_CLIP_MERGES = 48_894  # its file holds many more than it uses
_CLIP_PIECE = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_WORD_START = "▁"  # YouTokenToMe's
_AT_ONCE = 10_000  # captions


@dataclass(frozen=True)
class CaptionTokenizer:
    inner: tokenizers.Tokenizer
    size: int  # a few captions leave some ids unused

    @classmethod
    def fit(cls, captions: Sequence[str], size: int) -> Self:
        """Ignores case, and spells a caption's first word as it does the others."""
        steps = normalizers.Sequence([*_tidying(), normalizers.Prepend(" ")])

        def fit(draft: Path) -> None:
            inner = BytePairs.fit((steps.normalize_str(caption) for caption in captions), size).portable()
            inner.normalizer = steps
            inner.save(str(draft / FILE))

        digest = hashlib.sha256("\n".join(captions).encode()).hexdigest()
        # The captions' files are not known here, and may be private.
        entry = cached_folder("tokenizers", f"captions {size} {digest}", fit, "the captions", "owner")
        return cls(cls.read(entry / FILE).inner, size)

    @classmethod
    def read(cls, path: Path) -> Self:
        """The kind is known by the file's first line."""
        if not path.is_file():
            raise UserError(
                f"the text tokenizer {path} {'is not a file' if path.exists() else 'does not exist'}."
            )
        text = "".join(read_text(path)).strip()
        first, *lines = [line for line in text.split("\n") if line.strip()] or [""]
        try:
            if first.startswith("{"):
                inner = tokenizers.Tokenizer.from_str(text)
            elif re.fullmatch(r"\d+\s+\d+\s*", first):
                inner = _you_token_to_me([[int(word) for word in line.split()] for line in (first, *lines)])
            elif "#version" in first:
                inner = _clip([(left, right) for left, right in map(str.split, lines[:_CLIP_MERGES])])
            else:
                raise ValueError("its first line matches none of these formats")
        except Exception as error:  # the library raises plain Exceptions
            reason = f"it has no id {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{path} is not a whole YouTokenToMe model, CLIP merges file or tokenizer.json: {reason}."
            ) from None
        inner.no_padding()
        inner.no_truncation()
        return cls(inner, 1 + max(inner.get_vocab().values(), default=0))

    def encode(self, captions: Sequence[str]) -> list[list[int]]:
        parts = (list(captions[start : start + _AT_ONCE]) for start in range(0, len(captions), _AT_ONCE))
        return [
            one.ids for part in parts for one in self.inner.encode_batch_fast(part, add_special_tokens=False)
        ]

    def inputs(self, captions: Sequence[str], length: int) -> NDArray[np.int64]:
        return padded(self.encode(captions), self.size, length)


def padded(captions: Sequence[Sequence[int]], size: int, length: int) -> NDArray[np.int64]:
    """(B, 1 + length): the start token, and each caption cut or filled up with a token for each position.

    Padding follows from a caption's length. The original looks for id 0, which in CLIP's vocabulary is `!`.
    """
    rows = np.tile(np.array([START, *range(size, size + length)], np.int64), (len(captions), 1))
    for row, ids in zip(rows, captions, strict=True):
        row[1 : 1 + len(ids)] = ids[:length]
    return rows


def _tidying() -> list[normalizers.Normalizer]:
    spaces = normalizers.Replace(Regex(r"\s+"), " ")
    return [normalizers.NFC(), spaces, normalizers.Strip(), normalizers.Lowercase()]


def _you_token_to_me(lines: list[list[int]]) -> tokenizers.Tokenizer:
    """Two counts; `code point, id` for each character; `id, id, new id` for each merge; four special ids."""
    (characters, merges), *rows, specials = lines
    if len(rows) != characters + merges:
        raise ValueError(f"it announces {characters + merges + 2:,} lines and has {len(lines):,}")
    pieces = {number: chr(point) for point, number in rows[:characters]}
    pairs = []
    for left, right, joined in rows[characters:]:
        pairs.append((pieces[left], pieces[right]))
        pieces[joined] = pieces[left] + pieces[right]
    # With a space in it, no caption's word can spell a special token.
    pieces |= {
        number: f"<{name} >" for number, name in zip(specials, ("unk", "pad", "bos", "eos"), strict=True)
    }
    ids = {piece: number for number, piece in pieces.items() if number >= 0}
    inner = tokenizers.Tokenizer(models.BPE(ids, pairs, unk_token="<unk >", fuse_unk=True))
    words = pre_tokenizers.Split(Regex(f"[ \t\n\v\f\r{_WORD_START}]+"), "removed")
    inner.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.Metaspace(_WORD_START, "always")])
    return inner


def _clip(merges: list[tuple[str, str]]) -> tokenizers.Tokenizer:
    if not any(merge[-1].endswith("</w>") for merge in merges):
        raise ValueError("no merge ends a word with </w>, as CLIP's do")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    ids = {piece: number for number, piece in enumerate([*pieces, "<|startoftext|>", "<|endoftext|>"])}
    inner = tokenizers.Tokenizer(models.BPE(ids, merges, end_of_word_suffix="</w>"))
    quotes = [normalizers.Replace(Regex("[‘’‚‛]"), "'"), normalizers.Replace(Regex("[“”„‟]"), '"')]
    # Of CLIP's repairs by ftfy, the usual one.
    inner.normalizer = normalizers.Sequence([*quotes, *_tidying()])
    words = pre_tokenizers.Split(Regex(_CLIP_PIECE), "removed", invert=True)
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([words, spelling])
    return inner
