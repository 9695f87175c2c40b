"""A GPT's parameters and its peak memory in training, from its sizes alone. Loads without torch or numpy.

The estimate assumes the worst case: a CPU, and the precision that needs more under `auto`. With
`train.micro_batch_size=auto` it counts one sample a pass.
"""

import dataclasses

from runyard.nn.architecture import Architecture
from runyard.train.config import RecipeConfig
from runyard.train.memory import moments

_RUNTIME = 400 * 2**20  # Python, PyTorch and the launcher
_LOGITS_AT_ONCE = 2**24  # as in runyard.nn.loss
_KEPT_WIDTHS = 17  # what a block keeps of each token for the backward pass, in multiples of the width
_GELU_WIDTHS = 4  # of those, what runyard.nn.kernels.cpu_gelu finds again in float32
_SLACK = 1.25  # on memory that comes and goes, since the allocator cannot reuse every gap


def parameter_count(shape: Architecture) -> int:
    width = shape.width
    norm = (1 + shape.bias) * width if shape.norm == "layer" else 0
    block = 12 * width**2 + 9 * width * shape.bias + 2 * norm
    rows = shape.vocab_size * (2 - shape.tie_embeddings) + shape.context * (shape.positions == "learned")
    rows += shape.ngram_rows * (shape.ngrams > 1)
    return rows * width + shape.layers * block + norm


def peak_memory(
    shape: Architecture, config: RecipeConfig, samples: int, *, precision: str, drops_attention: bool
) -> int:
    """Of the fullest rank, with `samples` in a pass. Unlike a CPU, a GPU keeps no attention weights."""
    optim, train, parallel, size = (
        config.optim,
        config.train,
        config.parallel,
        4 if precision == "fp32" else 2,
    )
    stages, shards = parallel.stages or [shape.layers], (parallel.data or 1) if parallel.shard else 1
    # An early stage keeps a pass's activations until it has been through all the later ones.
    held_layers = max(layers * (len(stages) - at) for at, layers in enumerate(stages))
    shape = dataclasses.replace(shape, layers=max(stages))
    weights, tokens = 4 * parameter_count(shape), samples * shape.context
    table = shape.vocab_size * shape.width
    copies = 1 + (kept_moments := moments(optim.name, optim.beta1, optim.momentum))
    halves = bool(train.weight_rounding) + bool(kept_moments and optim.first_moment != "fp32")
    lasting = weights * (copies - halves / 2) / shards
    if size == 2 and shards == 1 and not train.weight_rounding:  # recomputed blocks keep no 16-bit copy
        lasting += 2 * table if train.activation_checkpointing and train.compile is not True else weights // 2

    attention = shape.heads * shape.context * (12 if drops_attention else 1.125 if size == 2 else 0)
    widths = _KEPT_WIDTHS - _GELU_WIDTHS * (size == 4 and shape.activation == "gelu")
    block = tokens * (widths * shape.width * size + attention)
    kept = tokens * shape.width * size if train.activation_checkpointing else block
    activations = held_layers * kept + 1.5 * block
    tables = 2 if size == 2 else 1  # its gradient, and in 16 bits a centred copy
    loss = size * (tables * table + 2 * min(tokens * shape.vocab_size, _LOGITS_AT_ONCE))

    # In a step's only pass, the gradients grow as the activations are freed.
    passing = _SLACK * activations
    is_only_pass = samples * (parallel.data or 1) >= train.batch_size
    gradients = max(weights / shards, passing) if is_only_pass else weights + passing
    return round(_RUNTIME + lasting + gradients + _SLACK * loss)
