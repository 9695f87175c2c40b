"""The architecture and tokenizer that come with starting weights, checked against the user's settings."""

import dataclasses
from typing import Any

from runyard.base.errors import UserError
from runyard.data import tokenizers
from runyard.data.tokenizers import Tokenizer
from runyard.nn.architecture import Architecture
from runyard.recipes.gpt2.config import SHAPE_DEFAULTS, GPT2Config
from runyard.train.weights.source import Source

_MOST_PADDING = 1024


def inherited_architecture(config: GPT2Config, source: Source, assets: dict[str, Any]) -> Architecture:
    if source.is_checkpoint:
        if "architecture" not in assets:
            raise UserError(f"{source.name} was not trained by the gpt2 recipe.")
        found = Architecture(**assets["architecture"])
    elif source.is_tensorflow:
        from runyard.recipes.gpt2 import tensorflow_run

        found = tensorflow_run.architecture(source, config.model.heads)
    elif (path := source.file("config.json")) is not None:
        found = Architecture.from_hugging_face(path)
    else:
        raise UserError(f"{source.name} is not a run, a checkpoint or a model: it has no config.json.")
    # Rotary positions fit any context. A table of positions can be cut short, but not in mid-training.
    context = config.model.context or found.context
    if found.positions == "rotary" or (context < found.context and not source.continued):
        found = dataclasses.replace(found, context=context)
    keys = (*SHAPE_DEFAULTS, "vocab_size")
    _check_given(source, [(f"model.{key}", getattr(config.model, key), getattr(found, key)) for key in keys])
    return found


def inherited_tokenizer(
    config: GPT2Config, source: Source, assets: dict[str, Any], vocab_size: int
) -> tuple[str | None, Tokenizer | None]:
    """The tokenizer's kind, as `data.tokenizer` names it, and the tokenizer. Token files need neither."""
    wanted = config.data.tokenizer
    if (tokenizer := tokenizers.pretrained(source.location)) is not None:
        kind = assets.get("tokenizer") or _kind_of(tokenizer)
        _check_given(source, [("data.tokenizer", wanted, kind)])
        size = assets.get("bpe_size", tokenizer.size)
        _check_given(source, [("data.vocab_size", config.data.vocab_size, size)])
    elif wanted == "bytes":
        kind, tokenizer = wanted, tokenizers.Bytes()
    else:
        return kind_for_tokens(vocab_size), None
    if tokenizer.size > vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.size:,} tokens, but {source.name} has embeddings for only "
            f"{vocab_size:,}."
        )
    return kind, tokenizer


def kind_for_tokens(vocab_size: int) -> str | None:
    """Token files do not say what made them. A vocabulary of GPT-2's size, padded or not, is taken as its."""
    return "gpt2" if 0 <= vocab_size - Architecture.vocab_size < _MOST_PADDING else None


def _kind_of(tokenizer: Tokenizer) -> str:
    if isinstance(tokenizer, tokenizers.Subwords):
        return "gpt2" if tokenizer.size == Architecture.vocab_size else "bpe"
    return "bytes" if isinstance(tokenizer, tokenizers.Bytes) else "chars"


def _check_given(source: Source, settings: list[tuple[str, Any, Any]]) -> None:
    """A setting that is left out follows the weights."""
    remedy = (
        "Keep its values, or start afresh: fork without --at, or restore only the weights."
        if source.continued
        else "Use its values, or leave these settings out (as the gpt2-finetune example does) to follow it."
    )
    source.check_settings(((key, ours, theirs) for key, ours, theirs in settings if ours is not None), remedy)
