"""The sentence VAE: BERT gives a Gaussian over the latent, and GPT-2 decodes a draw from it.

B sentences, T tokens, N unpadded tokens, D width, Z latent size, V vocabulary.
`present` is (B, T), False at the padding after a sentence.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runyard.nn.architecture import Architecture, BertShape
from runyard.nn.blocks import BlockCache
from runyard.nn.loss import IGNORE, token_cross_entropies
from runyard.nn.models.bert import Bert
from runyard.nn.models.gpt import GPT
from runyard.nn.unpad import Unpadded
from runyard.recipes.optimus.config import OptimusModel
from runyard.recipes.optimus.sentences import Padded


def kl_by_dimension(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL(q || N(0, I)) of each dimension."""
    return (mean**2 + log_variance.expm1() - log_variance) / 2


def above_free_bits(kl: Tensor, target: float) -> Tensor:
    """A sentence's dimension costs nothing, and gets no gradient, until its KL is above `target`."""
    return torch.where(kl > target, kl, 0.0)


class Encoder(nn.Module):
    def __init__(self, shape: BertShape, settings: OptimusModel) -> None:
        super().__init__()
        self.unit_variance = settings.deterministic_connect
        self.bert = Bert(shape, settings.dropout)
        self.posterior = _projection(shape.width, 2 * settings.latent_size)

    def forward(self, tokens: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and log variance, each (B, Z) in float32."""
        mean, log_variance = self.posterior(self.bert(tokens, present)).float().chunk(2, -1)
        return mean, torch.zeros_like(mean) if self.unit_variance else log_variance


class Decoder(nn.Module):
    """GPT-2 that sees the latent as one more key and value in each layer, and added to each embedding."""

    def __init__(
        self, shape: Architecture, latent_size: int, *, memory: bool, embedding: bool, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.gpt = GPT(shape, dropout)
        self.memory = _projection(latent_size, shape.layers * shape.width) if memory else None
        self.embedding = _projection(latent_size, shape.width) if embedding else None
        self.first_position = int(memory)  # the memory takes position 0
        self.context = shape.context - self.first_position

    def total_loss(self, tokens: Tensor, present: Tensor, latents: Tensor) -> Tensor:
        """The sum of `sentence_losses`, with its gradient, found without holding the logits."""
        states, targets, _ = self._predict(tokens, present, latents)
        return self.gpt.head(states, targets)

    def sentence_losses(self, tokens: Tensor, present: Tensor, latents: Tensor) -> Tensor:
        """-log p(x | z), (B,), over every token after the first."""
        states, targets, unpadded = self._predict(tokens, present, latents)
        states, table = self.gpt.head.norm(states), self.gpt.head.tokens.weight
        if states.requires_grad:  # the chunked loss has a gradient only for its plain sum
            logits = F.linear(states, table - table.mean(0))  # centred, or bf16 would round them coarsely
            losses = F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="none")
        else:
            losses = token_cross_entropies(states, table, targets)
        return unpadded.pad(losses).sum(1)

    def hidden(self, tokens: Tensor, latents: Tensor, cache: list[BlockCache] | None = None) -> Tensor:
        """(B, T, D). With a cache, `tokens` continue the ones that it has seen."""
        start = max(self.first_position, cache[0].attention.length if cache else 0)
        positions = torch.arange(start, start + tokens.shape[1], device=tokens.device)
        return self._run(tokens, positions, latents, None, cache)

    def new_cache(self, capacity: int) -> list[BlockCache]:
        return self.gpt.new_cache(capacity + self.first_position)

    def next_logits(self, tokens: Tensor, cache: list[BlockCache] | None, latents: Tensor) -> Tensor:
        """(B, V), for the token after the last."""
        return self.gpt.head.logits(self.hidden(tokens, latents, cache)[:, -1])

    def _predict(self, tokens: Tensor, present: Tensor, latents: Tensor) -> tuple[Tensor, Tensor, Unpadded]:
        """The states, (N, D), of the tokens that another follows, and those others, (N,)."""
        unpadded = Unpadded(present[:, 1:])
        targets = unpadded.unpad(tokens[:, 1:].masked_fill(~present[:, 1:], IGNORE))
        inputs, positions = unpadded.unpad(tokens[:, :-1]), unpadded.positions + self.first_position
        return self._run(inputs, positions, latents, unpadded, None), targets, unpadded

    def _run(
        self,
        tokens: Tensor,
        positions: Tensor,
        latents: Tensor,
        unpadded: Unpadded | None,
        cache: list[BlockCache] | None,
    ) -> Tensor:
        embed, blocks = self.gpt.embed, self.gpt.blocks
        assert embed.positions is not None
        x = embed.tokens(tokens) + embed.positions(positions)
        latents = latents.to(x.dtype)
        if self.embedding is not None:
            shift = self.embedding(latents)  # (B, D)
            x = x + (shift[:, None] if unpadded is None else shift.index_select(0, unpadded.rows))
        x = embed.dropout(x)
        slots = None if self.memory is None else self.memory(latents).chunk(len(blocks), -1)
        for index, block in enumerate(blocks):
            x = block(
                x, cache[index] if cache else None, unpadded=unpadded, slot=slots[index] if slots else None
            )
        return x


class SentenceVAE(nn.Module):
    def __init__(self, encoder: BertShape, decoder: Architecture, settings: OptimusModel) -> None:
        super().__init__()
        self.settings = settings
        self.encoder = Encoder(encoder, settings)
        self.decoder = Decoder(
            decoder,
            settings.latent_size,
            memory=settings.latent_as_memory,
            embedding=settings.latent_as_embedding,
            dropout=settings.dropout,
        )

    def forward(
        self,
        encoder_tokens: Tensor,
        encoder_present: Tensor,
        decoder_tokens: Tensor,
        decoder_present: Tensor,
        noise: Tensor,
        beta: float,
    ) -> dict[str, Tensor]:
        """Sums over the sentences. `noise` is (B, Z). `nll` and `kl` have no weights or free bits."""
        mean, log_variance = self.encoder(encoder_tokens, encoder_present)
        latents = mean + (log_variance / 2).exp() * noise
        if self.settings.length_weighted_loss:
            losses = self.decoder.sentence_losses(decoder_tokens, decoder_present, latents)
            nll, reconstruction = losses.sum(), (losses / decoder_present.sum(1)).sum()
        else:
            nll = reconstruction = self.decoder.total_loss(decoder_tokens, decoder_present, latents)
        kl = kl_by_dimension(mean, log_variance)  # (B, Z)
        charged = (
            kl if self.settings.deterministic_connect else above_free_bits(kl, self.settings.dim_target_kl)
        )
        return {
            "loss": reconstruction + beta * charged.sum(),
            "nll": nll,
            "kl": kl.sum(),
            "beta": nll.new_tensor(beta * len(noise)),
        }


def on_device(padded: Padded, model: SentenceVAE) -> tuple[Tensor, Tensor]:
    device = next(model.parameters()).device
    return torch.as_tensor(padded[0], device=device), torch.as_tensor(padded[1], device=device)


def _projection(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.02)
    return layer
