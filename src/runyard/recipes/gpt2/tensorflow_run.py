"""A TensorFlow checkpoint in OpenAI's layout, as this recipe's architecture and training state."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from runyard.base.errors import UserError
from runyard.nn.architecture import Architecture
from runyard.nn.convert.hf_gpt2 import from_hugging_face
from runyard.nn.convert.tf_gpt2 import OpenAICheckpoint
from runyard.train.config import OptimConfig
from runyard.train.weights.source import ForeignState, Source

_TRANSPOSED = {"exp_avg_sq_row": "exp_avg_sq_col", "exp_avg_sq_col": "exp_avg_sq_row"}


def architecture(source: Source, heads: int | None) -> Architecture:
    sizes = _open(source).config
    if (heads := sizes.get("n_head", heads)) is None or sizes["n_embd"] % heads:
        raise UserError(
            f"{source.name} has no hparams.json to say how many heads it has. "
            f"Set model.heads to a divisor of its width, {sizes['n_embd']}."
        )
    return Architecture(
        vocab_size=sizes["vocab_size"],
        context=sizes["n_positions"],
        layers=sizes["n_layer"],
        width=sizes["n_embd"],
        heads=heads,
    )


def weights(source: Source) -> Iterator[tuple[str, Tensor]]:
    """Under Hugging Face's names."""
    return _open(source).weights()


def training_state(source: Source, optim: OptimConfig) -> ForeignState:
    checkpoint = _open(source)
    if checkpoint.optimizer is None or (step := checkpoint.global_step) is None:
        raise source.only_weights()
    if checkpoint.optimizer != optim.name.replace("adamw", "adam"):
        raise UserError(
            f"{source.name} was trained with {checkpoint.optimizer}, so {optim.name} cannot continue it. "
            "Use that optimizer, or restore only the weights."
        )
    return ForeignState(step, _moments(checkpoint))


def _open(source: Source) -> OpenAICheckpoint:
    return OpenAICheckpoint(Path(source.location))


def _moments(checkpoint: OpenAICheckpoint) -> Iterator[tuple[str, Tensor]]:
    for their_name in checkpoint.shapes:
        for key, moment in checkpoint.optimizer_state(their_name).items():
            ((name, moment),) = from_hugging_face([(their_name, moment)], tied=True)
            if name.startswith("blocks."):
                key = _TRANSPOSED.get(key, key)
            is_adams_count = key == "step" and checkpoint.optimizer == "adam"  # its kernel takes a float
            yield f"{name}/{key}", moment.float() if is_adams_count else moment.contiguous()
