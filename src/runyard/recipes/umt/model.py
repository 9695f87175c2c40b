"""The Transformer of Lample et al. (2018), whose layers and tables are shared or belong to one language.

B batch, S source tokens, T target tokens, N unpadded tokens, D width, V a language's vocabulary.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from runyard.nn.architecture import BlockShape
from runyard.nn.attention import Encoded
from runyard.nn.blocks import Block, BlockCache
from runyard.nn.linear import linear
from runyard.nn.loss import IGNORE, linear_cross_entropy
from runyard.nn.unpad import Unpadded
from runyard.recipes.umt.settings import TranslatorShape
from runyard.recipes.umt.texts import PAD

M = TypeVar("M", bound=nn.Module)

_FIRST_POSITION = PAD + 1


@functools.lru_cache(maxsize=8)
def sinusoids(length: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(length, D): all the sines, then all the cosines."""
    frequencies = 10000 ** (-torch.arange(width // 2, dtype=torch.float64) / (width // 2 - 1))
    angles = torch.arange(_FIRST_POSITION, _FIRST_POSITION + length)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1).to(device, dtype)


class Output(nn.Module):
    def __init__(self, table: nn.Embedding | None, size: int, width: int) -> None:
        super().__init__()
        bound = width**-0.5
        # An Embedding, so that Muon treats it as a table and not as a hidden matrix.
        self.table = table or nn.Embedding(
            size, width, _weight=torch.empty(size, width).uniform_(-bound, bound)
        )
        self.bias = nn.Parameter(torch.empty(size).uniform_(-bound, bound))


class Stack(nn.Module):
    """The encoder or the decoder. Each list has an entry for every language; a shared entry is repeated."""

    def __init__(
        self,
        tables: Sequence[nn.Embedding],
        block: BlockShape,
        shared: Sequence[bool],
        shape: TranslatorShape,
    ) -> None:
        super().__init__()
        self.width = shape.width
        self.tables = nn.ModuleList(tables)
        layers = [_for_each_language(lambda _: _block(block), len(tables), is_shared) for is_shared in shared]
        self.layers = nn.ModuleList(map(nn.ModuleList, layers))
        self.norm = nn.LayerNorm(shape.width) if shape.final_norm else nn.Identity()
        self.dropout = nn.Dropout(shape.dropout)
        has_vectors = shape.language_vectors and block.causal
        self.languages = nn.Embedding(len(tables), shape.width) if has_vectors else None
        if self.languages is not None:
            nn.init.normal_(self.languages.weight, std=shape.width**-0.5)

    def forward(
        self,
        tokens: Tensor,
        language: int,
        *,
        unpadded: Unpadded | None = None,
        encoded: Encoded | None = None,
        cache: list[BlockCache] | None = None,
    ) -> Tensor:
        """(N, D) with `unpadded`, else (B, T, D). With a cache, `tokens` continue those it has seen."""
        start = cache[0].attention.length if cache else 0
        end = start + tokens.shape[1]
        x = self.tables[language](tokens if unpadded is None else unpadded.unpad(tokens))
        if self.languages is not None:
            x = x + self.languages.weight[language]
        positions = sinusoids(256 * math.ceil(end / 256), self.width, x.device, x.dtype)
        positions = positions[start:end] if unpadded is None else positions[unpadded.positions]
        x = self.dropout(torch.add(positions, x, alpha=self.width**0.5))
        for index, layer in enumerate(self.layers):
            block = cast(nn.ModuleList, layer)[language]
            x = block(x, cache[index] if cache else None, unpadded=unpadded, encoded=encoded)
        return self.norm(x)


class Translator(nn.Module):
    def __init__(self, shape: TranslatorShape, vocabulary_sizes: Sequence[int]) -> None:
        super().__init__()
        self.label_smoothing = shape.label_smoothing
        self._held: list[nn.Parameter] = []
        count, width, layers = len(vocabulary_sizes), shape.width, shape.decoder_layers or shape.layers

        def new_tables() -> list[nn.Embedding]:
            return _for_each_language(
                lambda at: _table(vocabulary_sizes[at], width), count, shape.share_embeddings
            )

        # The layers next to the latent space are shared: the encoder's last, and the decoder's first.
        shared = [index >= shape.private_encoder_layers for index in range(shape.layers)]
        self.encoder = Stack(tables := new_tables(), _block_shape(shape, is_decoder=False), shared, shape)
        tables = tables if shape.tie_encoder_decoder else new_tables()
        shared = [index < layers - shape.private_decoder_layers for index in range(layers)]
        self.decoder = Stack(tables, _block_shape(shape, is_decoder=True), shared, shape)
        outputs = _for_each_language(
            lambda at: Output(tables[at] if shape.tie_output else None, vocabulary_sizes[at], width),
            count,
            shape.share_output,
        )
        self.outputs = nn.ModuleList(outputs)

    @property
    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def output(self, language: int) -> Output:
        return cast(Output, self.outputs[language])

    def forward(
        self, source: Tensor, target: Tensor, languages: tuple[int, int], held: str | None = None
    ) -> dict[str, Tensor]:
        """The summed loss of `target`, (B, T), given `source`, (B, S). The half `held` gets no gradient.

        A sentence is its language's start token, its pieces and the end token, with padding after it.
        """
        self._hold(held)
        encoded = self.encode(source, languages[0])
        wanted = target[:, 1:]
        unpadded = Unpadded(wanted != PAD)
        hidden = self.decoder(target[:, :-1], languages[1], unpadded=unpadded, encoded=encoded)
        wanted, output = (
            unpadded.unpad(wanted.masked_fill(wanted == PAD, IGNORE)),
            self.output(languages[1]),
        )
        smoothing = self.label_smoothing if self.training else 0.0
        loss = linear_cross_entropy(
            hidden, output.table.weight, wanted, bias=output.bias, smoothing=smoothing
        )
        return {"loss": loss}

    def encode(self, source: Tensor, language: int) -> Encoded:
        present = source != PAD
        unpadded = Unpadded(present)
        return Encoded(unpadded.pad(self.encoder(source, language, unpadded=unpadded)), present)

    def _hold(self, half: str | None) -> None:
        """Until the next forward pass, since the backward pass may compute this one again."""
        for weight in self._held:
            weight.requires_grad_(True)
        named = self.named_parameters() if half else ()
        self._held = [weight for name, weight in named if half_of(name) == half and weight.requires_grad]
        for weight in self._held:
            weight.requires_grad_(False)


class Writer:
    """The decoder of one language, as `generate` and `beam_search` take it."""

    context = 2**31  # sinusoids have no last position

    def __init__(self, model: Translator, language: int) -> None:
        self._decoder, self._language, self._output = model.decoder, language, model.output(language)

    def new_cache(self, capacity: int) -> list[BlockCache]:
        return [BlockCache(capacity) for _ in self._decoder.layers]

    def next_logits(self, tokens: Tensor, cache: list[BlockCache] | None, encoded: Any, /) -> Tensor:
        hidden = self._decoder(tokens, self._language, encoded=encoded, cache=cache)[:, -1]
        return linear(hidden, self._output.table.weight, self._output.bias)


def half_of(parameter: str) -> str:
    """A table that both halves use counts as the encoder's."""
    return "encoder" if parameter.startswith("encoder.") else "decoder"


def _for_each_language(make: Callable[[int], M], count: int, is_shared: bool) -> list[M]:
    return [make(0)] * count if is_shared else [make(language) for language in range(count)]


def _table(size: int, width: int) -> nn.Embedding:
    weight = torch.randn(size, width) * width**-0.5
    weight[PAD] = 0
    return nn.Embedding(size, width, padding_idx=PAD, _weight=weight)


def _block_shape(shape: TranslatorShape, *, is_decoder: bool) -> BlockShape:
    differs = is_decoder and shape.decoder_pre_norm is not None
    return BlockShape(
        width=shape.width,
        heads=(is_decoder and shape.decoder_heads) or shape.heads,
        mlp_width=shape.mlp_width,
        causal=is_decoder,
        cross_attention=is_decoder,
        post_norm=not (shape.decoder_pre_norm if differs else shape.pre_norm),
        activation="relu",
        residual_dropout=shape.dropout,
        attention_dropout=shape.attention_dropout,
        activation_dropout=shape.activation_dropout,
    )


def _block(shape: BlockShape) -> Block:
    block = Block(shape)
    for name, layer in block.named_modules():
        if isinstance(layer, nn.Linear):
            # Xavier's bound, with queries, keys and values counted as one matrix.
            outputs = 3 * shape.width if name in ("cross.query", "cross.key_value") else layer.out_features
            bound = math.sqrt(6 / (layer.in_features + outputs))
            nn.init.uniform_(layer.weight, -bound, bound)
            nn.init.zeros_(layer.bias)
    return block
