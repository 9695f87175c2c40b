"""The settings that starting weights fix, because their tokenizers come with them. Loads without torch."""

from typing import Any

from runyard.base.errors import UserError
from runyard.recipes.dalle.config import DalleConfig
from runyard.spec.values import flatten
from runyard.train.weights.source import Source


def fixed_settings(config: DalleConfig, *, exclude_defaults: bool = False) -> dict[str, Any]:
    """Those that the weights' shapes would not give away."""
    wanted: Any = {"image_tokenizer": True, "data": {"tokenizer", "vocab_size"}}
    chosen = flatten(config.model_dump(include=wanted, exclude_defaults=exclude_defaults))
    return {key: value for key, value in chosen.items() if value != {}} | {"model.heads": config.model.heads}


def check_inherited(config: DalleConfig, source: Source, assets: dict[str, Any]) -> None:
    if "text_size" not in assets:
        raise UserError(f"{source.name} was not trained by the dalle recipe.")
    wanted = fixed_settings(config, exclude_defaults=True)
    source.check_settings((key, value, assets["settings"].get(key, value)) for key, value in wanted.items())
