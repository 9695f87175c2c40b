"""The shapes and tokenizers of the encoder and decoder: pretrained, new, or those of a checkpoint."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from runyard.base.errors import UserError
from runyard.data import tokenizers
from runyard.nn.architecture import Architecture, BertShape
from runyard.recipes.optimus.config import BASE_SIZE, SIZES, OptimusModel
from runyard.recipes.optimus.vocabulary import DECODER_MARKERS, ENCODER_MARKERS, Vocabulary
from runyard.train.weights.source import Source

_FILES = ("encoder-tokenizer.json", "decoder-tokenizer.json")
_LATENT_KEYS = ("latent_size", "latent_as_memory", "latent_as_embedding")
_HEAD_SIZE = 64
_NEW_CONTEXT = 512
# The original's names. Their size is known, so another size is refused before any download.
_BASE_MODELS = {"bert-base-cased": "google-bert/bert-base-cased", "gpt2": tokenizers.GPT2}


@dataclass(frozen=True)
class Stacks:
    encoder: BertShape
    decoder: Architecture
    encoder_vocabulary: Vocabulary
    decoder_vocabulary: Vocabulary
    encoder_source: Source | None = None  # pretrained weights that are yet to be loaded
    decoder_source: Source | None = None

    @property
    def vocabularies(self) -> tuple[Vocabulary, Vocabulary]:
        return self.encoder_vocabulary, self.decoder_vocabulary

    @property
    def max_tokens(self) -> int:
        """Markers included. The decoder never reads the last, which leaves a position for its memory."""
        return min(self.encoder.context, self.decoder.context)

    @classmethod
    def new(cls, model: OptimusModel, fit_tokenizer: Callable[[], tokenizers.Tokenizer]) -> Self:
        """Each stack is the pretrained one that the settings name, or else starts from scratch."""
        bert, size = _starting_point("encoder", model, BertShape.from_hugging_face)
        if bert is None:
            words = Vocabulary.of_byte_pairs(fit_tokenizer(), ENCODER_MARKERS)
            encoder = BertShape(vocab_size=words.size, context=_NEW_CONTEXT, **size)
        else:
            words, encoder = Vocabulary.of_bert(bert), BertShape.from_hugging_face(_config_file(bert))
            _check_fit(bert, words.size, encoder.vocab_size)
        gpt2, size = _starting_point("decoder", model, Architecture.from_hugging_face)
        if gpt2 is None:
            pieces, decoder = fit_tokenizer(), Architecture(context=_NEW_CONTEXT, **size)
        else:
            pieces, decoder = _byte_pairs(gpt2), Architecture.from_hugging_face(_config_file(gpt2))
            _check_fit(gpt2, pieces.size, decoder.vocab_size)
        marked = Vocabulary.of_byte_pairs(pieces, DECODER_MARKERS)
        return cls(encoder, dataclasses.replace(decoder, vocab_size=marked.size), words, marked, bert, gpt2)

    @classmethod
    def saved(cls, model: OptimusModel, source: Source, assets: dict[str, Any]) -> Self:
        if not source.is_checkpoint or "latent" not in assets:
            raise UserError(
                f"{source.name} is not a run or checkpoint of the optimus recipe. "
                "To start from a BERT and a GPT-2, name them in model.encoder and model.decoder."
            )
        stored = [(key, assets[stack][key]) for stack in ("encoder", "decoder") for key in SIZES]
        source.check_settings(
            (f"model.{key}", getattr(model, key), value)
            for key, value in [*stored, *assets["latent"].items()]
            if getattr(model, key) is not None
        )
        words, pieces = (Vocabulary.load(Path(source.location, name)) for name in _FILES)
        return cls(BertShape(**assets["encoder"]), Architecture(**assets["decoder"]), words, pieces)

    def assets(self, model: OptimusModel) -> dict[str, Any]:
        """What `saved` reads, besides the tokenizers."""
        return {
            "encoder": dataclasses.asdict(self.encoder),
            "decoder": dataclasses.asdict(self.decoder),
            "latent": {key: getattr(model, key) for key in _LATENT_KEYS},
        }

    def save_tokenizers(self, folder: Path) -> None:
        for vocabulary, name in zip(self.vocabularies, _FILES, strict=True):
            vocabulary.save(folder / name)


def _starting_point(
    stack: str, model: OptimusModel, read_shape: Callable[[Path], object]
) -> tuple[Source | None, dict[str, Any]]:
    """The pretrained weights, if they are to be used, and the stack's size."""
    name: str | None = getattr(model, stack)
    source, size = None, BASE_SIZE
    if name is not None:
        source = Source(_BASE_MODELS.get(name, name), f"model.{stack} ({name})", is_checkpoint=False)
        if source.location not in _BASE_MODELS.values():
            shape = read_shape(_config_file(source))
            size = {key: getattr(shape, key) for key in SIZES}
    changed = {key: getattr(model, key) for key in SIZES if getattr(model, key) not in (None, size[key])}
    if source is not None:
        source.check_settings(
            ((f"model.{key}", value, size[key]) for key, value in changed.items()),
            f"Use its values, or start the {stack} from scratch with model.{stack}=null.",
        )
        source.weight_files()  # fetched, or found to be missing, before any run is made
        return source, size
    size = {**size, **changed}
    if "width" in changed and model.heads is None:
        size["heads"] = max(1, size["width"] // _HEAD_SIZE)
    if size["width"] % size["heads"]:
        raise UserError(
            f"the {stack}'s width, {size['width']}, is not a multiple of model.heads={size['heads']}."
        )
    return None, size


def _config_file(source: Source) -> Path:
    if (path := source.file("config.json")) is None:
        raise UserError(f"{source.name} is not a model: it has no config.json.")
    return path


def _byte_pairs(source: Source) -> tokenizers.Tokenizer:
    if not isinstance(found := tokenizers.pretrained(source.location), tokenizers.BytePairs):
        raise UserError(f"{source.name} has no {tokenizers.FILE} of GPT-2's kind.")
    return found


def _check_fit(source: Source, tokens: int, rows: int) -> None:
    if tokens > rows:
        raise UserError(
            f"the tokenizer of {source.name} has {tokens:,} tokens, but the model has embeddings for "
            f"only {rows:,}."
        )
