"""Turns a picture into a grid of tokens and back, by finite scalar quantization (Mentzer et al., 2023).

B batch, S pixels a side, G tokens a side, D width, L latent numbers.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def to_signal(pixels: Tensor) -> Tensor:
    """From bytes to [-1, 1]."""
    return pixels / 127.5 - 1


def to_pixels(signal: Tensor) -> Tensor:
    return ((signal.float().clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)


class _Residual(nn.Module):
    """Over (B, G, G, D). With a kernel of 1 it sees each cell alone."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        inner = 2 * width if kernel == 1 else width
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Conv2d(width, inner, kernel, padding=kernel // 2)
        self.out = nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.mix(self.norm(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x + self.out(F.gelu(mixed))


class ImageAutoencoder(nn.Module):
    """A token depends on its own patch alone, so equal patches are equal tokens, which a transformer learns
    far sooner. The decoder sees the neighbouring tokens too, and fits the patches together.
    """

    def __init__(self, *, patch: int, codes: int, width: int, layers: int) -> None:
        super().__init__()
        self.patch, self.codes = patch, codes
        fours, odd = divmod(codes.bit_length() - 1, 2)
        levels = [8] * odd + [4] * (fours - odd)
        places = [math.prod(levels[:index]) for index in range(len(levels))]
        self.levels = nn.Buffer(torch.tensor(levels), persistent=False)
        self.places = nn.Buffer(torch.tensor(places), persistent=False)
        self.encoder = nn.Sequential(
            nn.Linear(3 * patch**2, width),
            *(_Residual(width, 1) for _ in range(layers)),
            nn.LayerNorm(width),
            nn.Linear(width, len(levels)),
        )
        self.decoder = nn.Sequential(
            nn.Linear(len(levels), width),
            *(_Residual(width, 3) for _ in range(layers)),
            nn.Linear(width, 3 * patch**2),
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """The summed squared error of (B, S, S, 3) bytes, on a scale from -1 to 1."""
        patches = self._patches(pixels)
        latents = self._latents(patches)
        rounded = latents + (self._centres(self._digits(latents)) - latents).detach()
        return (self._decoded(rounded).float() - patches).square().sum()

    def encode(self, pixels: Tensor) -> Tensor:
        """From (B, S, S, 3) bytes to (B, G, G) tokens."""
        return (self._digits(self._latents(self._patches(pixels))) * self.places).sum(-1)

    def decode(self, tokens: Tensor) -> Tensor:
        patches = self._decoded(self._centres(tokens[..., None] // self.places % self.levels))
        return to_pixels(F.pixel_shuffle(patches.permute(0, 3, 1, 2), self.patch).permute(0, 2, 3, 1))

    def _patches(self, pixels: Tensor) -> Tensor:
        return F.pixel_unshuffle(to_signal(pixels).permute(0, 3, 1, 2), self.patch).permute(0, 2, 3, 1)

    def _latents(self, patches: Tensor) -> Tensor:
        """(B, G, G, L) in [-1, 1]."""
        return self.encoder(patches.to(self._dtype)).float().tanh()

    def _digits(self, latents: Tensor) -> Tensor:
        return ((latents + 1) / 2 * (self.levels - 1)).round().long()

    def _centres(self, digits: Tensor) -> Tensor:
        return 2 * digits / (self.levels - 1) - 1

    def _decoded(self, latents: Tensor) -> Tensor:
        return self.decoder(latents.to(self._dtype))

    @property
    def _dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype
