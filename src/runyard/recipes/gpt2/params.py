"""The params file of main_gpt2.py: one JSON object, or the built-in settings of that name."""

import json
import os
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.base.places import is_url
from runyard.spec.pasted import read_text
from runyard.spec.values import Tree

_COMMON = {"n_vocab": 50257, "n_ctx": 1024, "batch_size_per_core": 1, "lr": 2.5e-4, "warmup_steps": 0}
_COMMON |= dict.fromkeys(("embed_dropout", "attn_dropout", "res_dropout"), 0.0)
_AS_FIRST_TRAINED = {"weight_decay": 0.01, "scale_by_in": True, "scale_by_depth": True}
_LARGEST = {
    "n_layer": 48,
    "n_embd": 1600,
    "n_head": 25,
    "opt_name": "adafactor",
    "beta1": 0.0,
    "precision": "bfloat16",
    "iterations": 20,
    "max_steps": 300_000,
}
_SMALLEST = {
    "n_layer": 12,
    "n_embd": 768,
    "n_head": 12,
    "opt_name": "adam",
    "beta1": 0.9,
    "beta2": 0.999,
    "epsilon": 1e-9,
    "iterations": 50,
    "max_steps": 500_000,
}
BUILT_IN: dict[str, Tree] = {
    "117M.json": {**_COMMON, **_SMALLEST, **_AS_FIRST_TRAINED, "train_steps": 507_407},
    "1.5B.json": {**_COMMON, **_LARGEST, **_AS_FIRST_TRAINED, "train_steps": 1_038_814},
    "1558M.json": {**_COMMON, **_LARGEST, "scale_by_in": False, "scale_by_depth": False, "train_steps": -1},
}


def is_built_in(name: str, path: str) -> bool:
    """`path` is where a file of that name would be."""
    return name.removeprefix("./") in BUILT_IN and not os.path.lexists(path)


def read_params(name: str, path: str) -> Tree:
    if is_built_in(name, path):
        return BUILT_IN[name.removeprefix("./")]
    if is_url(name):
        raise UserError(f"--params takes a local file, not a URL. Download {name} first.")
    if not os.path.lexists(path):
        raise UserError(f"--params: there is no file {path}. The built-in names are {', '.join(BUILT_IN)}.")

    def without_repeats(pairs: list[tuple[str, Any]]) -> Tree:
        found: Tree = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise UserError(f"{path} gives {key} twice, as {found[key]} and as {value}; keep one.")
            found[key] = value
        return found

    try:
        params = json.loads(read_text(Path(path)).text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}:{error.lineno}: not valid JSON ({error.msg}, column {error.colno})."
        ) from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path} is not a params file: {error}.") from None
    if not isinstance(params, dict):
        raise UserError(f'{path} must hold one JSON object, such as {{"n_layer": 12}}.')
    return params
