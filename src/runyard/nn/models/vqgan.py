"""VQGAN (Esser et al., 2021) for inference, under the tensor names of a taming-transformers checkpoint.

B batch, S pixels a side, G tokens a side.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runyard.nn.attention import attend
from runyard.nn.models.image_autoencoder import to_pixels, to_signal


@dataclass(frozen=True, kw_only=True)
class VQGANShape:
    """The defaults are the ImageNet model with 1,024 codes."""

    base: int = 128  # channels
    widths: Sequence[int] = (128, 128, 256, 256, 512)  # at each level, from the finest
    attends: Sequence[bool] = (False, False, False, False, True)
    blocks: int = 2  # at each level of the encoder; the decoder has one more
    latent: int = 256
    code_size: int = 256
    codes: int = 1024

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        """The tensors say all that the model's YAML file does. Raises KeyError for one that is missing."""
        found = [re.fullmatch(r"encoder\.down\.(\d+)\.block\.(\d+)\.conv1\.bias", name) for name in tensors]
        places = [(int(match[1]), int(match[2])) for match in found if match]
        last_level, last_block = max(places, default=(0, 0))
        levels = [f"encoder.down.{level}" for level in range(min(last_level, len(places)) + 1)]
        codes, code_size = tensors["quantize.embedding.weight"].shape
        return cls(
            base=len(tensors["encoder.conv_in.bias"]),
            widths=[len(tensors[f"{level}.block.0.conv1.bias"]) for level in levels],
            attends=[f"{level}.attn.0.q.bias" in tensors for level in levels],
            blocks=min(last_block, len(places)) + 1,
            latent=len(tensors["encoder.conv_out.bias"]),
            code_size=code_size,
            codes=codes,
        )


def _norm(width: int) -> nn.Module:
    return nn.GroupNorm(32, width, 1e-6)


def _convolution(before: int, after: int) -> nn.Module:
    return nn.Conv2d(before, after, 3, padding=1)


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(before), _convolution(before, after)
        self.norm2, self.conv2 = _norm(after), _convolution(after, after)
        self.nin_shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        queries, keys, values = (part(normed).flatten(2).mT[:, None] for part in (self.q, self.k, self.v))
        return x + self.proj_out(attend(queries, keys, values, causal=False).mT.reshape(x.shape))


class _Resample(nn.Module):
    def __init__(self, width: int, *, down: bool) -> None:
        super().__init__()
        self.down = down
        self.conv = nn.Conv2d(width, width, 3, stride=2) if down else _convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)) if self.down else F.interpolate(x, scale_factor=2))


class _Level(nn.Module):
    def __init__(self, before: int, width: int, blocks: int, attends: bool, then: str | None) -> None:
        """`then` is `downsample` or `upsample`."""
        super().__init__()
        self.block = nn.ModuleList(_Residual(width if index else before, width) for index in range(blocks))
        self.attn = nn.ModuleList(_Attention(width) if attends else nn.Identity() for _ in range(blocks))
        self.then = then
        if then is not None:
            self.add_module(then, _Resample(width, down=then == "downsample"))

    def forward(self, x: Tensor) -> Tensor:
        for block, attention in zip(self.block, self.attn, strict=True):
            x = attention(block(x))
        return x if self.then is None else self.get_submodule(self.then)(x)


class _Middle(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block_1, self.attn_1 = _Residual(width, width), _Attention(width)
        self.block_2 = _Residual(width, width)


class _Encoder(nn.Module):
    def __init__(self, shape: VQGANShape) -> None:
        super().__init__()
        inputs, last = [shape.base, *shape.widths], len(shape.widths) - 1
        self.conv_in = _convolution(3, shape.base)
        self.down = nn.Sequential()
        for level, (width, attends) in enumerate(zip(shape.widths, shape.attends, strict=True)):
            then = "downsample" if level < last else None
            self.down.append(_Level(inputs[level], width, shape.blocks, attends, then))
        self.mid = _Middle(inputs[-1])
        self.norm_out, self.conv_out = _norm(inputs[-1]), _convolution(inputs[-1], shape.latent)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv_out(F.silu(self.norm_out(self.mid(self.down(self.conv_in(x))))))


class _Decoder(nn.Module):
    def __init__(self, shape: VQGANShape) -> None:
        super().__init__()
        inputs = [*shape.widths[1:], shape.widths[-1]]
        self.conv_in = _convolution(shape.latent, inputs[-1])
        self.mid = _Middle(inputs[-1])
        self.up = nn.ModuleList(
            _Level(inputs[level], width, shape.blocks + 1, attends, "upsample" if level else None)
            for level, (width, attends) in enumerate(zip(shape.widths, shape.attends, strict=True))
        )
        self.norm_out, self.conv_out = _norm(shape.widths[0]), _convolution(shape.widths[0], 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.mid(self.conv_in(x))
        for level in reversed(self.up):
            x = level(x)
        return self.conv_out(F.silu(self.norm_out(x)))


class VQGAN(nn.Module):
    def __init__(self, shape: VQGANShape) -> None:
        super().__init__()
        self.patch, self.codes = 2 ** (len(shape.widths) - 1), shape.codes
        self.encoder, self.decoder = _Encoder(shape), _Decoder(shape)
        self.quant_conv = nn.Conv2d(shape.latent, shape.code_size, 1)
        self.quantize = nn.ModuleDict({"embedding": nn.Embedding(shape.codes, shape.code_size)})
        self.post_quant_conv = nn.Conv2d(shape.code_size, shape.latent, 1)

    def encode(self, pixels: Tensor) -> Tensor:
        """From (B, S, S, 3) bytes to (B, G, G) tokens: the nearest code to each latent vector."""
        latents = self.quant_conv(self.encoder(to_signal(pixels).permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
        book = self.get_parameter("quantize.embedding.weight")
        return torch.argmin(book.square().sum(1) - 2 * latents @ book.T, -1)

    def decode(self, tokens: Tensor) -> Tensor:
        latents = self.quantize["embedding"](tokens).permute(0, 3, 1, 2)
        return to_pixels(self.decoder(self.post_quant_conv(latents)).permute(0, 2, 3, 1))
