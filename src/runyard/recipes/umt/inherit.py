"""What comes with starting weights, checked against the user's settings."""

from typing import Any

from runyard.base.errors import UserError
from runyard.recipes.umt import vocabulary
from runyard.recipes.umt.config import UMTConfig
from runyard.recipes.umt.vocabulary import Vocabulary
from runyard.train.weights.source import Source

_FREE = {"dropout", "attention_dropout", "activation_dropout", "label_smoothing", "frequency_bias"}
_VOCABULARY = ("langs", "lowercase", "merges", "min_count", "max_vocab")


def fixed_settings(config: UMTConfig) -> dict[str, Any]:
    """The settings that give a checkpoint's tensors their meaning."""
    names = {half: getattr(config.optim, half) for half in ("encoder", "decoder")}
    return {
        **{f"data.{key}": getattr(config.data, key) for key in _VOCABULARY},
        **{f"model.{key}": value for key, value in config.model.model_dump(exclude=_FREE).items()},
        **{f"optim.{half}": text and text.partition(",")[0] for half, text in names.items()},
    }


def inherited_vocabulary(config: UMTConfig, source: Source, assets: dict[str, Any]) -> Vocabulary:
    if "settings" not in assets or (path := source.file(vocabulary.FILE)) is None:
        raise UserError(f"{source.name} was not trained by the umt recipe.")
    found = Vocabulary.load(path)
    theirs = assets["settings"] | {"data.tokenizer": found.kind}
    ours = fixed_settings(config) | (
        {} if config.data.tokenizer == "auto" else {"data.tokenizer": config.data.tokenizer}
    )
    source.check_settings(
        (key, ours[key], theirs[key]) for key in ours if source.continued or not key.startswith("optim.")
    )
    return found
