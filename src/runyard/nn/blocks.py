"""The transformer block, for encoders and decoders alike.

B batch, T tokens, D width, N unpadded tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runyard.nn import kernels
from runyard.nn.activations import activate
from runyard.nn.architecture import BlockShape
from runyard.nn.attention import CrossAttention, Encoded, EncodedKeyValues, KeyValues, SelfAttention
from runyard.nn.kernels import cpu_gelu
from runyard.nn.linear import Linear
from runyard.nn.norms import make_norm
from runyard.nn.unpad import Unpadded


class FeedForward(nn.Module):
    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        inner = shape.mlp_width or 4 * shape.width
        self.activation = shape.activation
        self.up = Linear(shape.width, 2 * inner if shape.activation == "geglu" else inner, shape.bias)
        self.dropout = nn.Dropout(shape.activation_dropout)
        self.down = Linear(inner, shape.width, shape.bias)

    def forward(self, x: Tensor) -> Tensor:
        if self._suits_kernel(x):
            return kernels.loaded["gelu_layer"](
                x, self.up.weight, self.up.bias, self.down.weight, self.down.bias
            )
        inner = self.up(x)
        if self.activation == "gelu" and not self.dropout.p and cpu_gelu.suits(inner):
            return cpu_gelu.gelu_then_linear(inner, self.down.weight, self.down.bias)
        return self.down(self.dropout(activate(self.activation, inner)))

    def _suits_kernel(self, x: Tensor) -> bool:
        """Uncompiled blocks wait on launches, and the kernel's take longer. Wide ones gain nothing."""
        return (
            torch.compiler.is_compiling()
            and "gelu_layer" in kernels.loaded
            and self.activation == "gelu"
            and not self.dropout.p
            and x.dtype == self.up.weight.dtype in (torch.bfloat16, torch.float16)
            and self.up.in_features <= 1024
            and self.up.in_features % 64 == self.up.out_features % 64 == 0
        )


class BranchEnd(nn.Module):
    """Dropout, the sandwich norm (Ding et al., 2021) and layer scale (Touvron et al., 2021), where wanted."""

    def __init__(self, shape: BlockShape, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout
        self.norm = _norm(shape) if shape.sandwich_norm else None
        start = shape.layer_scale
        self.scale = None if start is None else nn.Parameter(torch.full((shape.width,), start))

    def forward(self, x: Tensor) -> Tensor:
        if self.dropout:
            x = F.dropout(x, self.dropout, self.training)
        if self.norm is not None:
            x = self.norm(x)
        return x if self.scale is None else x * self.scale


class BlockCache:
    """What a block remembers of the tokens that it has seen."""

    def __init__(self, capacity: int) -> None:
        self.attention = KeyValues(capacity)
        self.encoded = EncodedKeyValues()
        self.last_inputs: dict[str, Tensor] = {}  # for the token shift and for n-grams

    def select(self, rows: Tensor) -> None:
        """Keep these rows of the batch, in this order. A row may repeat, as in beam search."""
        self.attention.select(rows)
        self.encoded.select(rows)
        self.last_inputs = {branch: inputs[rows] for branch, inputs in self.last_inputs.items()}


class Block(nn.Module):
    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.token_shift, self.post_norm = shape.token_shift, shape.post_norm
        self.attention_norm = _norm(shape)
        self.attention = SelfAttention(
            shape.width,
            shape.heads,
            causal=shape.causal,
            bias=shape.bias,
            rotary=shape.rotary,
            qk_norm=shape.qk_norm,
            dropout=shape.attention_dropout,
            inner_width=shape.attention_width,
            qkv_bias=shape.qkv_bias,
        )
        self.attention_end = BranchEnd(shape, shape.attention_output_dropout)
        if shape.cross_attention:
            self.cross_norm = _norm(shape)
            self.cross = CrossAttention(
                shape.width, shape.heads, bias=shape.bias, dropout=shape.attention_dropout
            )
        self.mlp_norm = _norm(shape)
        self.mlp = FeedForward(shape)
        self.mlp_end = BranchEnd(shape)
        self.dropout = nn.Dropout(shape.residual_dropout)

    def forward(
        self,
        x: Tensor,
        cache: BlockCache | None = None,
        mask: Tensor | None = None,
        *,
        unpadded: Unpadded | None = None,
        slot: Tensor | None = None,
        encoded: Encoded | None = None,
        first_only: bool = False,
    ) -> Tensor:
        """`x` and the result are (B, T, D), or (N, D) with `unpadded`. `SelfAttention` explains `slot`.

        With `first_only` the result is (B, D): the feed-forward layer skips all tokens but the first.
        """
        if self.token_shift and (unpadded is not None or first_only):
            raise ValueError("the token shift needs whole, padded sequences")
        inputs = self._shifted(self._enter(x, self.attention_norm), "attention", cache)
        mixed = self.attention(inputs, cache.attention if cache else None, mask, unpadded=unpadded, slot=slot)
        x = self._leave(x, self.attention_end(mixed), self.attention_norm)
        if encoded is not None:
            inputs = self._enter(x, self.cross_norm)
            read = self.cross(inputs, encoded, cache.encoded if cache else None, unpadded=unpadded)
            x = self._leave(x, read, self.cross_norm)
        if first_only:
            x = (x if unpadded is None else unpadded.pad(x))[:, 0]
        inputs = self._shifted(self._enter(x, self.mlp_norm), "mlp", cache)
        return self._leave(x, self.mlp_end(self.mlp(inputs)), self.mlp_norm)

    def _enter(self, x: Tensor, norm: nn.Module) -> Tensor:
        return x if self.post_norm else norm(x)

    def _leave(self, x: Tensor, branch: Tensor, norm: nn.Module) -> Tensor:
        x = x + self.dropout(branch)
        return norm(x) if self.post_norm else x

    def _shifted(self, x: Tensor, branch: str, cache: BlockCache | None) -> Tensor:
        """Half of the channels come from the token before, as in RWKV. It halves the steps on characters."""
        if not self.token_shift:
            return x
        own, passed = x.chunk(2, -1)
        first = torch.zeros_like(passed[:, :1])
        if cache is not None:
            first, cache.last_inputs[branch] = cache.last_inputs.get(branch, first), passed[:, -1:]
        return torch.cat([own, torch.cat([first, passed[:, :-1]], 1)], -1)


def _norm(shape: BlockShape) -> nn.Module:
    return make_norm(shape.norm, shape.width, shape.bias, shape.norm_epsilon)
