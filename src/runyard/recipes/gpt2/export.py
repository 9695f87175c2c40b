"""Writes a checkpoint as a folder that `transformers` loads as GPT-2."""

import json
from pathlib import Path
from typing import Any

from runyard.data import tokenizers
from runyard.data.tokenizers import Tokenizer
from runyard.nn.architecture import Architecture
from runyard.spec.values import as_text
from runyard.train.weights.source import WEIGHTS, Source

_BLOCK_OPTIONS = ("positions", "norm", "qk_norm", "activation", "token_shift", "ngrams", "bias")


def departures(shape: Architecture) -> list[str]:
    """The settings for which GPT-2 has no counterpart."""
    changed = [key for key in _BLOCK_OPTIONS if getattr(shape, key) != getattr(Architecture, key)]
    return [f"model.{key}={as_text(getattr(shape, key))}" for key in changed]


def write_model(folder: Path, source: Source, shape: Architecture, settings: dict[str, Any]) -> None:
    """`settings` are further keys of `config.json`."""
    from runyard.nn.convert.hf_gpt2 import to_hugging_face
    from runyard.train.weights.files import read_tensors, write_tensors

    write_tensors(folder / WEIGHTS, dict(to_hugging_face(read_tensors(source.weight_files()))))
    config = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "vocab_size": shape.vocab_size,
        "n_positions": shape.context,
        "n_layer": shape.layers,
        "n_embd": shape.width,
        "n_head": shape.heads,
        "tie_word_embeddings": shape.tie_embeddings,
    }
    _write_json(folder / "config.json", config | settings)


def write_tokenizer(folder: Path, tokenizer: Tokenizer, context: int) -> None:
    (folder / tokenizers.FILE).write_text(tokenizer.portable().to_str(), encoding="utf-8")
    if not isinstance(tokenizer, tokenizers.Subwords):
        (folder / tokenizers.OWN_FILE).write_text(tokenizer.to_json(), encoding="utf-8")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    ends = (
        {}
        if tokenizer.separator is None
        else dict.fromkeys(("bos_token", "eos_token"), tokenizer.portable().id_to_token(tokenizer.separator))
    )
    _write_json(folder / "tokenizer_config.json", config | ends)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
