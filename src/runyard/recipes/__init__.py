"""The built-in recipes and their examples, found by name. Loads without torch or numpy."""

import functools
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runyard.base.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from runyard.train.config import RecipeConfig
    from runyard.train.recipe import Recipe

BUILT_IN = {
    "gpt2": "runyard.recipes.gpt2.recipe:GPT2Recipe",
    "llm": "runyard.recipes.llm.recipe:LLMRecipe",
    "optimus": "runyard.recipes.optimus.recipe:OptimusRecipe",
    "umt": "runyard.recipes.umt.recipe:UMTRecipe",
    "dalle": "runyard.recipes.dalle.recipe:DalleRecipe",
    "image_tokenizer": "runyard.recipes.image_tokenizer.recipe:ImageTokenizerRecipe",
    "vilbert": "runyard.recipes.vilbert.recipe:VilbertRecipe",
    "classifier": "runyard.recipes.classifier.recipe:ClassifierRecipe",
}


def examples() -> dict[str, Path]:
    """The packaged job files."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*/examples/*.yaml"))}


@functools.cache
def config_class(name: str) -> "type[RecipeConfig]":
    """The settings of a built-in recipe: `XConfig` in the `config.py` beside its `XRecipe`."""
    if name not in BUILT_IN:
        raise _unknown(name)
    class_name = BUILT_IN[name].partition(":")[2].removesuffix("Recipe") + "Config"
    return getattr(importlib.import_module(f"{__name__}.{name}.config"), class_name)


def recipe_class(name: str) -> "type[Recipe[Any]]":
    """A built-in recipe, or the user's own as `module:Class`."""
    from runyard.train.config import RecipeConfig
    from runyard.train.recipe import Recipe

    module_name, _, class_name = BUILT_IN.get(name, name).partition(":")
    if not class_name:
        raise _unknown(name)
    if module_name.endswith(".py") or not all(part.isidentifier() for part in module_name.split(".")):
        raise UserError(
            f"recipe '{name}': name the module as Python imports it, as in models.small:MyRecipe."
        )
    try:
        module = importlib.import_module(module_name)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"recipe '{name}': importing {module_name} failed{_describe(error)}") from None
    if (found := getattr(module, class_name, None)) is None:
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise UserError(
            f"recipe '{name}': {module_name} has no '{class_name}'. {did_you_mean(class_name, classes)}"
        )
    if not (isinstance(found, type) and issubclass(found, Recipe)):
        raise UserError(f"recipe '{name}': {class_name} is not a subclass of runyard's Recipe.")
    if not (isinstance(found.Config, type) and issubclass(found.Config, RecipeConfig)):
        raise UserError(f"recipe '{name}': {class_name}.Config is not a subclass of runyard's RecipeConfig.")
    return found


def _unknown(name: str) -> UserError:
    return UserError(
        f"unknown recipe '{name}'. {did_you_mean(name, BUILT_IN)} Your own is named module:Class."
    )


def _describe(error: Exception) -> str:
    """The error, with the line of the user's module that led to it."""
    import traceback

    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
    return f"{place}: {type(error).__name__}: {error}"
