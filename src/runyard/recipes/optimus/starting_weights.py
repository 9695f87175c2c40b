"""The starting weights of a new sentence VAE: a published BERT and GPT-2, or random ones."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from runyard.nn.architecture import Architecture
from runyard.nn.convert import hf_bert, hf_gpt2
from runyard.recipes.optimus.model import SentenceVAE
from runyard.recipes.optimus.stacks import Stacks
from runyard.recipes.optimus.vocabulary import DECODER_MARKERS
from runyard.train.weights.files import read_tensors
from runyard.train.weights.masters import load_weights
from runyard.train.weights.source import Source


def initialize(model: SentenceVAE, stacks: Stacks) -> None:
    if (bert := stacks.encoder_source) is not None:
        tensors = hf_bert.from_hugging_face(read_tensors(bert.weight_files()))
        load_weights(model.encoder.bert, tensors, bert.name)
    else:  # at 0.02, a narrow encoder's means start so far below the noise that the decoder ignores them
        for layer in model.encoder.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    if (gpt2 := stacks.decoder_source) is not None:
        load_weights(model.decoder.gpt, _with_markers(gpt2, stacks.decoder), gpt2.name)


def _with_markers(source: Source, shape: Architecture) -> Iterator[tuple[str, Tensor]]:
    """The added tokens start as the mean token.

    Random rows would give logits near 0, where GPT-2's lie near -100, and so take all the probability.
    """
    markers, tensors = len(DECODER_MARKERS), read_tensors(source.weight_files())
    for name, tensor in hf_gpt2.from_hugging_face(tensors, tied=shape.tie_embeddings):
        if name.endswith(".tokens.weight"):
            known = tensor[: shape.vocab_size - markers]
            tensor = torch.cat([known, known.mean(0).expand(markers, -1)])
        yield name, tensor
