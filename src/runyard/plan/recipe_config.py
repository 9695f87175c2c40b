"""Turns what a user wrote for a recipe into its complete, checked config."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runyard.base.places import absolute
from runyard.spec.settings import IsPath, Locate, Settings, path_fields, validate
from runyard.spec.values import Spelled, Tree, as_text, assign, has_key, lookup, without

_OTHER_LENGTH = {"train.steps": "train.epochs", "train.epochs": "train.steps"}


def set_setting(config: Tree, key: str, value: Any) -> Tree:
    """A length replaces the other way of giving one, and a mapping sets only the keys that it names."""
    if isinstance(value, Spelled) and isinstance(value.value, dict | list):
        value = value.value
    if isinstance(value, dict) and value:
        for name, item in value.items():
            config = set_setting(config, f"{key}.{name}", item)
        return config
    if key in _OTHER_LENGTH and value is not None:
        config = without(config, _OTHER_LENGTH[key])
    return assign(config, key, value)


def nested(config: Tree) -> Tree:
    """`optim.lr: 1` means `optim: {lr: 1}`."""
    tree = {key: value for key, value in config.items() if "." not in key and value is not None}
    for key in [key for key in config if "." in key]:
        tree = assign(tree, key, config[key])
    return tree


def complete(kind: type[Settings], config: Tree, locate: Locate, base_of: Callable[[str], Path]) -> Tree:
    """`config` with its defaults, and each path made absolute against the place where it was written."""
    for key, rule in path_fields(kind).items():
        if has_key(config, key):
            config = assign(config, key, _resolved(lookup(config, key), rule, base_of(key)))
    return validate(kind, config, locate).model_dump(mode="json")


def _resolved(value: Any, rule: IsPath, base: Path) -> Any:
    if isinstance(value, list):
        return [_resolved(item, rule, base) for item in value]
    if isinstance(value, dict):
        return {key: _resolved(item, rule, base) for key, item in value.items()}
    bare = value.value if isinstance(value, Spelled) else value
    if bare is None or bare == "" or isinstance(bare, bool | dict):
        return value
    text = as_text(value)
    path = absolute(text, base)
    if rule.if_exists:
        return path if os.path.exists(path) else text
    if glob.has_magic(text) and glob.has_magic(str(base)) and not os.path.exists(path):
        return absolute(text, Path(glob.escape(str(base))))  # brackets in the folder's name are no pattern
    return path
