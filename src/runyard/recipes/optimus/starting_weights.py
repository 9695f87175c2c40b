"""The starting weights of a new sentence VAE: a published BERT and GPT-2, or random ones."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from runyard.nn import bert_weights, gpt2_weights
from runyard.nn.gpt import GPT
from runyard.recipes.optimus.model import SentenceVAE
from runyard.recipes.optimus.stacks import Stacks
from runyard.recipes.optimus.vocabulary import DECODER_MARKERS
from runyard.train.sources import Source
from runyard.train.tensor_files import read_tensors
from runyard.train.weights import load_weights


def initialize(model: SentenceVAE, stacks: Stacks) -> None:
    if (bert := stacks.encoder_source) is not None:
        tensors = bert_weights.from_hugging_face(read_tensors(bert.weight_files()))
        load_weights(model.encoder.bert, tensors, bert.name)
    else:  # at 0.02, a narrow encoder's means start so far below the noise that the decoder ignores them
        for layer in model.encoder.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    if (gpt2 := stacks.decoder_source) is not None:
        gpt = model.decoder.gpt
        load_weights(gpt, _with_markers(gpt, gpt2, tied=stacks.decoder.tie_embeddings), gpt2.name)


def _with_markers(gpt: GPT, source: Source, *, tied: bool) -> Iterator[tuple[str, Tensor]]:
    """The rows of the added tokens keep their random values."""
    markers = len(DECODER_MARKERS)
    for name, tensor in gpt2_weights.from_hugging_face(read_tensors(source.weight_files()), tied=tied):
        if name.endswith(".tokens.weight"):
            own = gpt.get_parameter(name).detach()
            if tensor.shape[1:] == own.shape[1:]:  # otherwise the loader names the mismatch
                tensor = torch.cat([tensor[: len(own) - markers], own[-markers:]])
        yield name, tensor
