"""AllenNLP's settings: a Jsonnet config from a path or a URL, with overrides merged over it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.base.places import is_url
from runyard.base.storage import shown
from runyard.recipes.vilbert import jsonnet
from runyard.spec.flag_table import Original
from runyard.spec.pasted import read_text
from runyard.spec.secrets import is_secret_variable
from runyard.spec.values import Tree, map_text


def read_settings(place: str, overrides: str, original: Original) -> Tree | None:
    """None for a URL in a plan. The overrides come after evaluation, so they recompute nothing."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if f"{name}{value}".isprintable() and not is_secret_variable(name)
    }
    variables = {**inherited, **original.env}
    named = str(original.directory / "OVERRIDES")
    changes = _object(overrides.strip() or "{}", named, variables, may_import=True)
    if is_url(place):
        if (text := original.fetch(place)) is None:
            return None
        config = _object(text, shown(place), original.env, may_import=False)
    else:
        path = original.local(place)
        if not os.path.isfile(path):
            raise UserError(f"CONFIG is {place}, but there is no file {path}.")
        config = _object(read_text(Path(path)).text, path, variables, may_import=True)
    return map_text(overridden(config, changes), _none_as_null)


def overridden(config: Any, changes: Any, key: str = "") -> Any:
    """The rules from before AllenNLP 2.8: dotted keys nest, mappings merge, and digits index a list."""
    if not isinstance(changes, dict):
        return changes
    merged = config.copy() if isinstance(config, dict | list) else {}
    for dotted, change in changes.items():
        name, dot, rest = dotted.partition(".")
        change, inner = {rest: change} if dot else change, f"{key}.{name}".lstrip(".")
        if isinstance(merged, dict):
            merged[name] = overridden(merged.get(name), change, inner)
        elif name.isdecimal() and int(name) < len(merged):
            merged[int(name)] = overridden(merged[int(name)], change, inner)
        else:
            raise UserError(f"OVERRIDES sets {inner}, but {key} is a list of {len(merged)}, counted from 0.")
    return merged


def _none_as_null(text: str) -> Any:
    return None if text == "None" else text


def _object(text: str, name: str, variables: Mapping[str, str], *, may_import: bool) -> Tree:
    if not isinstance(value := jsonnet.evaluate(text, name, variables, may_import=may_import), dict):
        raise UserError(f"{name} must give an object, {{...}}.")
    return value
