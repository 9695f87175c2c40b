"""A GPT's parameters and its peak memory in training, from its sizes alone. Loads without torch or numpy."""

from runyard.nn.architecture import Architecture
from runyard.train.config import RecipeConfig
from runyard.train.memory import moments

_RUNTIME = 400 * 2**20  # Python, PyTorch and the launcher
_LOGITS_AT_ONCE = 2**25  # as in runyard.nn.loss
_KEPT_WIDTHS = 17  # what a block keeps of each token for the backward pass, in multiples of the width
_SLACK = 1.25  # on memory that comes and goes, since the allocator cannot reuse every gap


def parameter_count(shape: Architecture) -> int:
    width = shape.width
    norm = (1 + shape.bias) * width if shape.norm == "layer" else 0
    block = 12 * width**2 + 9 * width * shape.bias + 2 * norm
    rows = shape.vocab_size * (2 - shape.tie_embeddings) + shape.context * (shape.positions == "learned")
    return rows * width + shape.layers * block + norm


def peak_memory(
    shape: Architecture, config: RecipeConfig, samples: int, *, precision: str, drops_attention: bool
) -> int:
    """With `samples` in a forward pass, for the CPU's kernels. A GPU's keep no attention weights."""
    optim, size = config.optim, 2 if precision == "bf16" else 4
    weights, tokens = 4 * parameter_count(shape), samples * shape.context
    table = shape.vocab_size * shape.width
    lasting = weights * (1 + moments(optim.name, optim.beta1, optim.momentum))
    if precision == "bf16":  # recomputed blocks keep no bf16 copy of their weights
        casts_on_use = config.train.activation_checkpointing and config.train.compile is not True
        lasting += 2 * table if casts_on_use else weights // 2

    attention = shape.heads * shape.context * (12 if drops_attention else 1.125 if size == 2 else 0)
    block = tokens * (_KEPT_WIDTHS * shape.width * size + attention)
    kept = tokens * shape.width * size if config.train.activation_checkpointing else block
    activations = shape.layers * kept + 1.5 * block
    loss = size * (2 * table + 2 * min(tokens * shape.vocab_size, _LOGITS_AT_ONCE))

    # In a step's only pass, the gradients grow as the activations are freed.
    passing = _SLACK * activations
    gradients = weights + passing if samples < config.train.batch_size else max(weights, passing)
    return round(_RUNTIME + lasting + gradients + _SLACK * loss)
