"""The losses of the three objectives, as sums over a pass."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runyard.data.chat.tokens import Sample
from runyard.recipes.llm.network import Network


class LanguageModel(Network):
    def forward(
        self,
        samples: Sequence[Sample],
        seed: int | None = None,
        *,
        reference: Tensor | None = None,
        beta: float = 0.0,
        only_scores: bool = False,
    ) -> dict[str, Tensor]:
        """With a `reference`, which is the `scores` of another model, the samples are preference pairs."""
        sequences = [tokens.ids for sample in samples for tokens in sample]
        targets = [np.flatnonzero(tokens.trained) for sample in samples for tokens in sample]
        balance: list[Tensor] | None = [] if self.balances_experts and self.training else None
        if reference is None and not only_scores:
            sums = {"loss": self.losses(sequences, targets, seed, summed=True, balance=balance)}
            shares = [float(len(places)) for places in targets]  # of what the loss is a mean over
        else:  # log-probabilities: chosen, rejected
            scores = -self.losses(sequences, targets, seed, balance=balance).view(-1, 2)
            if reference is None:
                return {"scores": scores}
            sums, shares = preference_sums(scores, reference, beta), [0.5] * len(sequences)
        if balance:
            added = (torch.cat(balance) * torch.tensor(shares, device=self.device)).sum()
            sums |= {"loss": sums["loss"] + added, "balance_loss": added.detach()}
        return sums


def preference_sums(scores: Tensor, reference: Tensor, beta: float) -> dict[str, Tensor]:
    """DPO (Rafailov et al., 2023), equation 7."""
    rewards = beta * (scores - reference)
    margins = rewards[:, 0] - rewards[:, 1]
    with torch.no_grad():
        reported = {
            "accuracy": (margins > 0).sum(),
            "chosen_likelier": (scores[:, 0] > scores[:, 1]).sum(),
            "chosen_reward": rewards[:, 0].sum(),
            "rejected_reward": rewards[:, 1].sum(),
        }
    return {"loss": -F.logsigmoid(margins).sum(), **reported}
