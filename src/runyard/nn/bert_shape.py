"""The shape of a BERT. Loads without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from runyard.nn.architecture import BlockShape, check_config, read_config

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
