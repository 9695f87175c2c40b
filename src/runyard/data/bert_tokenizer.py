"""BERT's WordPiece tokenizer: a published one, or one that is made from the data."""

import json
from collections import Counter
from collections.abc import Iterable

import tokenizers
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from runyard.base.errors import UserError
from runyard.base.text import text_of
from runyard.data.hub import model_file
from runyard.data.tokenizers import FILE, with_markers

_MARKERS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")


def read_bert_tokenizer(model: str, name: str) -> tokenizers.Tokenizer:
    """That of a model's folder or Hugging Face name. `name` is for messages."""
    path = model_file(model, FILE) or model_file(model, "vocab.txt")
    if path is None:
        raise UserError(f"{name} has no {FILE} and no vocab.txt.")
    settings = None if path.name == FILE else model_file(model, "tokenizer_config.json")
    try:
        if path.name == FILE:
            return _marked(path.read_text(encoding="utf-8"))
        options = json.loads(text_of(settings.read_bytes(), settings)) if settings else {}
        lower = options.get("do_lower_case", True)
        return _marked(BertWordPieceTokenizer(str(path), lowercase=lower).to_str())
    except Exception as error:  # the library raises plain Exceptions
        raise UserError(f"{path} is not a BERT's tokenizer: {error}") from None


def fit_bert_tokenizer(texts: Iterable[str], size: int) -> tokenizers.Tokenizer:
    """Every character, then the commonest words. The library's trainer gives other pieces at each run."""
    normalizer, splitter = (
        tokenizers.normalizers.BertNormalizer(),
        tokenizers.pre_tokenizers.BertPreTokenizer(),
    )
    words: Counter[str] = Counter()
    for spaced, times in Counter(part for text in texts for part in text.split()).items():
        for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(spaced)):
            words[word] += times
    letters = sorted({letter for word in words for letter in word})
    pieces = [*_MARKERS, *letters, *(f"##{letter}" for letter in letters)]
    common = sorted((word for word in words if len(word) > 1), key=lambda word: (-words[word], word))
    pieces += common[: max(0, size - len(pieces))]
    return _marked(BertWordPieceTokenizer({piece: index for index, piece in enumerate(pieces)}).to_str())


def _marked(saved: str) -> tokenizers.Tokenizer:
    return with_markers(tokenizers.Tokenizer.from_str(saved), *_MARKERS[2:])
