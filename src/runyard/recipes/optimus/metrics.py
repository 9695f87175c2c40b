"""What an evaluation measures for each sentence, and the metrics of a whole split.

B sentences in a batch, n in the split, K draws, Z latent size. Everything is in nats.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from runyard.recipes.optimus.model import SentenceVAE, kl_by_dimension, on_device
from runyard.recipes.optimus.sentences import Sentences
from runyard.train.batches import Draw
from runyard.train.recipe import Row

_ACTIVE_VARIANCE = 0.01
_LEAST_GAIN = 0.1  # nats a sentence
_TOKENS_AT_A_TIME = 4096
_PAIRS_AT_A_TIME = 2**22


def measure(model: SentenceVAE, sentences: Sentences, draw: Draw, draws: int) -> Row:
    """Arrays with a row for each sentence. Its noise follows from its position, not from its batch."""
    mean, log_variance = model.encoder(*on_device(sentences.encoder.padded(draw.ids), model))
    # Half the split away, since neighbouring lines often say nearly the same.
    others = [(index + len(sentences) // 2) % len(sentences) for index in draw.ids]
    other_mean, _ = model.encoder(*on_device(sentences.encoder.padded(others), model))
    shape = (draws, mean.shape[1])
    drawn = [draw.generator(index).standard_normal(shape, np.float32) for index in range(len(draw))]
    noise = torch.as_tensor(np.stack(drawn, 1), device=mean.device)  # (K, B, Z)
    latents = mean + (log_variance / 2).exp() * noise
    tokens, present = on_device(sentences.decoder.padded(draw.ids), model)
    losses = _reconstruction(model, tokens, present, torch.cat([torch.stack([mean, other_mean]), latents]))
    prior_over_posterior = (noise**2 + log_variance - latents**2).sum(-1) / 2  # log p(z) - log q(z | x)
    found = {
        "nll_own_code": losses[0],
        "nll_other_code": losses[1],
        "nll": losses[2:].mean(0),
        "kl": kl_by_dimension(mean, log_variance).sum(-1),
        "nll_marginal": -log_mean_exp(prior_over_posterior - losses[2:], 0),
        "tokens": present.sum(1),
        "mean": mean,
        "log_variance": log_variance,
        "latent": latents[0].clone(),  # a view would keep all K draws alive
    }
    return {name: values.cpu().numpy() for name, values in found.items()}


def summarize(rows: Sequence[Row]) -> dict[str, float]:
    found = {name: torch.as_tensor(np.concatenate([row[name] for row in rows])).double() for name in rows[0]}
    means = {name: float(values.mean()) for name, values in found.items()}
    elbo = means["nll"] + means["kl"]
    return {
        "loss": elbo,  # unlike the training loss, it compares runs with different β and free bits
        "elbo": elbo,
        "nll": means["nll"],
        "kl": means["kl"],
        "perplexity": _exp(means["nll_marginal"] / means["tokens"]),
        "perplexity_predicted": _exp(means["nll_marginal"] / (means["tokens"] - 1)),
        "sentences": len(found["tokens"]),
        "tokens": float(found["tokens"].sum()),
        "mi": mutual_information(found["mean"], found["log_variance"], found["latent"]),
        "au": active_units(found["mean"]),
        "nll_own_code": means["nll_own_code"],
        "nll_other_code": means["nll_other_code"],
    }


def collapse_warning(results: Mapping[str, float]) -> str | None:
    """Free bits can keep units active that the decoder never reads, so its use of them is checked too."""
    gain = results["nll_other_code"] - results["nll_own_code"]
    if results["sentences"] < 2 or (results["au"] and gain >= _LEAST_GAIN):
        return None
    return (
        f"the posterior has collapsed, or is yet to be learned: {results['au']:.0f} latent units are active, "
        f"and a sentence's own code gains {gain:.2f} nats over another's. Train for longer, raise "
        "model.dim_target_kl or model.ratio_zero, or lower model.beta."
    )


def log_mean_exp(values: Tensor, dim: int) -> Tensor:
    return values.logsumexp(dim) - math.log(values.shape[dim])


def active_units(means: Tensor) -> int:
    """How many dimensions of the posterior means, (n, Z), vary across sentences (Burda et al., 2016)."""
    return int((means.var(0) >= _ACTIVE_VARIANCE).sum()) if len(means) > 1 else 0


def mutual_information(means: Tensor, log_variances: Tensor, latents: Tensor) -> float:
    """E log q(z | x) - E log q(z), with q(z) the mixture of all n posteriors (Hoffman and Johnson, 2016).

    All are (n, Z) in float64, with one latent drawn for each sentence. The n x n densities are matrix
    products, taken a band of rows at a time. Both terms leave out Z ln(2 pi) / 2, which cancels.
    """
    precisions = (-log_variances).exp()
    coefficients = torch.cat([-precisions / 2, means * precisions], 1)  # of z squared and of z
    constants = -(means**2 * precisions + log_variances).sum(1) / 2
    mixture = math.fsum(
        float(log_mean_exp(torch.addmm(constants, torch.cat([band**2, band], 1), coefficients.T), 1).sum())
        for band in latents.split(max(1, _PAIRS_AT_A_TIME // len(means)))
    )
    return float(-(1 + log_variances).sum(1).mean() / 2) - mixture / len(means)


def _reconstruction(model: SentenceVAE, tokens: Tensor, present: Tensor, latents: Tensor) -> Tensor:
    """-log p(x | z), (K, B), for `latents`, (K, B, Z)."""
    parts = [
        model.decoder.sentence_losses(
            tokens.repeat(len(part), 1), present.repeat(len(part), 1), part.flatten(0, 1)
        )
        for part in latents.split(max(1, _TOKENS_AT_A_TIME // int(present.sum())))
    ]
    return torch.cat(parts).view(latents.shape[:2])


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)
