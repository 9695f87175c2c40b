"""The shapes of a block, a GPT and a BERT. Loads without torch."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from runyard.base.errors import UserError
from runyard.base.text import text_of

Positions = Literal["learned", "rotary"]
Norm = Literal["layer", "rms"]
Activation = Literal["gelu", "relu2"]  # "gelu" is GPT-2's approximation with tanh
BlockActivation = Activation | Literal["exact_gelu", "relu", "geglu"]

# What a Hugging Face config must say, or leave out, for its model to be the one that runyard builds.
_GPT2_AS_PUBLISHED = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


@dataclass(frozen=True, kw_only=True)
class BlockShape:
    """The defaults are GPT-2's block."""

    width: int
    heads: int
    mlp_width: int | None = None  # None is four times the width
    attention_width: int | None = None  # of self-attention's heads together; None is the width
    causal: bool = True
    cross_attention: bool = False
    post_norm: bool = False
    sandwich_norm: bool = False  # a second norm, on what a branch adds
    layer_scale: float | None = None  # where the learned gains on what a branch adds start
    norm: Norm = "layer"
    norm_epsilon: float = 1e-5  # of layer norm
    activation: BlockActivation = "gelu"
    bias: bool = True
    qkv_bias: bool = True
    rotary: bool = False
    qk_norm: bool = False
    token_shift: bool = False
    residual_dropout: float = 0.0
    attention_dropout: float = 0.0  # on the probabilities
    attention_output_dropout: float = 0.0
    activation_dropout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults are GPT-2 117M."""

    vocab_size: int = 50257
    context: int = 1024
    layers: int = 12
    width: int = 768
    heads: int = 12
    positions: Positions = "learned"
    norm: Norm = "layer"
    qk_norm: bool = False
    activation: Activation = "gelu"
    token_shift: bool = False
    ngrams: int = 1
    ngram_rows: int = 16384
    bias: bool = True
    tie_embeddings: bool = True

    def block(self, dropout: float = 0.0) -> BlockShape:
        return BlockShape(
            width=self.width,
            heads=self.heads,
            norm=self.norm,
            activation=self.activation,
            bias=self.bias,
            rotary=self.positions == "rotary",
            qk_norm=self.qk_norm,
            token_shift=self.token_shift,
            residual_dropout=dropout,
            attention_dropout=dropout,
        )

    @classmethod
    def from_hugging_face(cls, path: Path) -> Self:
        """From a `config.json`."""
        config = read_config(path)
        width = config.get("n_embd", cls.width)
        check_config(path, config, {**_GPT2_AS_PUBLISHED, "n_inner": (4 * width, None)})
        return cls(
            vocab_size=config.get("vocab_size", cls.vocab_size),
            context=config.get("n_positions", cls.context),
            layers=config.get("n_layer", cls.layers),
            width=width,
            heads=config.get("n_head", cls.heads),
            tie_embeddings=config.get("tie_word_embeddings", True),
        )


def read_config(path: Path) -> dict[str, Any]:
    """A Hugging Face model's `config.json`."""
    try:
        return dict(json.loads(text_of(path.read_bytes(), path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a model's config: {error}.") from None


def check_config(path: Path, config: dict[str, Any], supported: Mapping[str, Sequence[Any]]) -> None:
    """Each key of `supported` must be left out, or have one of its values."""
    for key, allowed in supported.items():
        if config.get(key, allowed[0]) not in allowed:
            raise UserError(f"{path} has {key}={config[key]!r}; only {allowed[0]!r} is supported.")


# What a Hugging Face config must say, or leave out, for its model to be the one that runyard builds.
_AS_PUBLISHED = {
    "model_type": ("bert",),
    "hidden_act": ("gelu",),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
}


@dataclass(frozen=True, kw_only=True)
class BertShape:
    """The defaults are bert-base-cased."""

    vocab_size: int = 28996
    context: int = 512
    layers: int = 12
    width: int = 768
    heads: int = 12
    mlp_width: int | None = None  # None is four times the width
    token_types: int = 2
    norm_epsilon: float = 1e-12

    def block(self, dropout: float = 0.0) -> BlockShape:
        return BlockShape(
            width=self.width,
            heads=self.heads,
            mlp_width=self.mlp_width,
            causal=False,
            post_norm=True,
            norm_epsilon=self.norm_epsilon,
            activation="exact_gelu",
            residual_dropout=dropout,
            attention_dropout=dropout,
        )

    @classmethod
    def from_hugging_face(cls, path: Path) -> Self:
        """From a `config.json`."""
        config = read_config(path)
        check_config(path, config, _AS_PUBLISHED)
        return cls(
            vocab_size=config.get("vocab_size", cls.vocab_size),
            context=config.get("max_position_embeddings", cls.context),
            layers=config.get("num_hidden_layers", cls.layers),
            width=config.get("hidden_size", cls.width),
            heads=config.get("num_attention_heads", cls.heads),
            mlp_width=config.get("intermediate_size"),
            token_types=config.get("type_vocab_size", cls.token_types),
            norm_epsilon=config.get("layer_norm_eps", cls.norm_epsilon),
        )
