"""From sentences to codes and back, in batches. A sentence's code is the mean of its posterior.

n sentences, Z latent size.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from runyard.base.console import notice
from runyard.base.units import count
from runyard.data.order import derive_seed
from runyard.nn.decoding import before_end, generate
from runyard.recipes.optimus.model import SentenceVAE, on_device
from runyard.recipes.optimus.sentences import pad
from runyard.recipes.optimus.stacks import Stacks

_BATCH_SIZE = 64


class LatentSpace:
    def __init__(self, model: SentenceVAE, stacks: Stacks) -> None:
        self._model, self._stacks = model, stacks

    @torch.no_grad()
    def encode(self, sentences: Sequence[str]) -> Tensor:
        """(n, Z), on the CPU."""
        rows, limit = self._stacks.encoder_vocabulary.encode(sentences), self._stacks.encoder.context
        if cut := sum(len(row) > limit for row in rows):
            notice(f"warning: cut {count(cut, 'sentence')} to the encoder's {limit} tokens.")
        rows = [row[:-1][: limit - 1] + row[-1:] for row in rows]
        codes = torch.empty(len(rows), self._model.settings.latent_size)
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        for start in range(0, len(order), _BATCH_SIZE):
            ids = order[start : start + _BATCH_SIZE]
            mean, _ = self._model.encoder(*on_device(pad([rows[index] for index in ids]), self._model))
            codes[ids] = mean.cpu()
        return codes

    def prior(self, draws: int, seed: int) -> Tensor:
        """(draws, Z). Asking for more leaves the first ones as they are."""
        generator = np.random.default_rng(derive_seed(seed, "prior"))
        return torch.as_tensor(
            generator.standard_normal((draws, self._model.settings.latent_size), np.float32)
        )

    def decode(
        self, codes: Tensor, *, length: int, seed: int, temperature: float, top_k: int | None, top_p: float
    ) -> list[str]:
        """A sentence of at most `length` tokens for each of `codes`."""
        decoder, vocabulary = self._model.decoder, self._stacks.decoder_vocabulary
        device = next(decoder.parameters()).device
        sentences: list[str] = []
        for start in range(0, len(codes), _BATCH_SIZE):
            batch = codes[start : start + _BATCH_SIZE]
            tokens = generate(
                decoder,
                torch.full((len(batch), 1), vocabulary.start, device=device),
                min(length + 1, decoder.context),
                condition=batch.to(device),
                end=vocabulary.end,
                seed=[derive_seed(seed, "tokens", start + row) for row in range(len(batch))],
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                banned=vocabulary.never_generated(),
            )
            sentences += map(vocabulary.decode, before_end(tokens, vocabulary.end))
        return sentences
