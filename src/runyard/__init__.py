"""From one job file to a result. docs/api.md describes these names; importing them loads no torch."""

from typing import TYPE_CHECKING, Any

from runyard.base.version import VERSION as __version__

if TYPE_CHECKING:
    from runyard.api.notebook import RunInfo, Runs, runs
    from runyard.api.script import config, log, output_dir, should_stop
    from runyard.base.errors import UserError
    from runyard.train.batches import Batch, Draw, Objective
    from runyard.train.config import DataConfig, ModelConfig, RecipeConfig
    from runyard.train.recipe import Recipe
    from runyard.train.sampling import SampleOptions, Sampling
    from runyard.train.weights.source import Source

__all__ = [
    "Batch",
    "DataConfig",
    "Draw",
    "ModelConfig",
    "Objective",
    "Recipe",
    "RecipeConfig",
    "RunInfo",
    "Runs",
    "SampleOptions",
    "Sampling",
    "Source",
    "UserError",
    "__version__",
    "config",
    "log",
    "output_dir",
    "runs",
    "should_stop",
]

_PLACES = {
    **dict.fromkeys(["config", "log", "output_dir", "should_stop"], "runyard.api.script"),
    **dict.fromkeys(["RunInfo", "Runs", "runs"], "runyard.api.notebook"),
    **dict.fromkeys(["Batch", "Draw", "Objective"], "runyard.train.batches"),
    **dict.fromkeys(["DataConfig", "ModelConfig", "RecipeConfig"], "runyard.train.config"),
    **dict.fromkeys(["SampleOptions", "Sampling"], "runyard.train.sampling"),
    "Recipe": "runyard.train.recipe",
    "Source": "runyard.train.weights.source",
    "UserError": "runyard.base.errors",
}


def __getattr__(name: str) -> Any:
    """Loads each part when it is first used, so that every command starts quickly."""
    if name not in _PLACES:
        raise AttributeError(f"module 'runyard' has no attribute '{name}'")
    import importlib

    globals()[name] = getattr(importlib.import_module(_PLACES[name]), name)
    return globals()[name]
