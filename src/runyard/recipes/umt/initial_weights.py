"""Puts word vectors and word frequencies into a new model, and freezes its tables."""

from typing import cast

import torch
from torch import Tensor, nn

from runyard.recipes.umt.config import UMTConfig
from runyard.recipes.umt.embeddings import StartingPoint
from runyard.recipes.umt.model import Translator
from runyard.recipes.umt.texts import END


@torch.no_grad()
def start_from(model: Translator, point: StartingPoint, config: UMTConfig) -> None:
    for index, language in enumerate(config.data.langs):
        output = model.output(index)
        if language in point.vectors:
            vectors = torch.from_numpy(point.vectors[language])
            tables = [model.encoder.tables[index], model.decoder.tables[index]]
            for table in [*tables, output.table] if config.embeddings.output else tables:
                weight = cast(nn.Embedding, table).weight
                weight.copy_(torch.where(vectors.any(1, keepdim=True), vectors, weight))
        if config.model.frequency_bias:
            languages = config.data.langs if config.model.share_output else [language]
            output.bias.copy_(
                _log_frequencies(torch.stack([torch.from_numpy(point.counts[name]) for name in languages]))
            )


def freeze_tables(model: Translator, config: UMTConfig) -> None:
    model.encoder.tables.requires_grad_(not config.embeddings.freeze_encoder)
    model.decoder.tables.requires_grad_(not config.embeddings.freeze_decoder)


def _log_frequencies(counts: Tensor) -> Tensor:
    totals = counts.sum(0) + 0.1
    totals[END] = totals.max()  # about as common as a full stop
    return (totals / totals.sum()).log()
