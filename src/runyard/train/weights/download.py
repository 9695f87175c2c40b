"""Brings the model folder at a URL into the cache: only the files that its newest weights need."""

import json
from pathlib import Path

from runyard.base import storage
from runyard.base.errors import UserError
from runyard.data.remote import fetch

_ANY_MODEL = ("assets.json", "config.json", "tokenizer.json", "vocab.json", "merges.txt")


def fetch_model(url: str, weights: str) -> Path:
    """A TensorFlow checkpoint, or a folder whose weights are in the file, or the shards of, `weights`."""
    url = url.rstrip("/")
    if state := _if_present(url, "checkpoint"):
        return _fetch_tensorflow(url, state.parent)
    if not (found := _if_present(url, weights) or _if_present(url, f"{weights}.index.json")):
        raise UserError(
            f"{storage.shown(url)} holds no checkpoint: no run, no {weights} and no TensorFlow 'checkpoint'."
        )
    for name in [*_ANY_MODEL, *(shard_names(found) if found.name != weights else [])]:
        _if_present(url, name)
    return found.parent


def shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{index} is not an index of weight files.") from None


def _fetch_tensorflow(url: str, folder: Path) -> Path:
    from runyard.nn.convert.tf_bundle import Bundle
    from runyard.nn.convert.tf_gpt2 import SIDE_FILES, newest_prefix

    prefix = newest_prefix(folder)
    fetch(f"{url}/{prefix.name}.index")
    for shard in Bundle(prefix).shards:
        fetch(f"{url}/{shard.name}")
    for name in SIDE_FILES:
        _if_present(url, name)
    return folder


def _if_present(url: str, name: str) -> Path | None:
    try:
        storage.describe(f"{url}/{name}")
    except storage.NotFound:
        return None
    return fetch(f"{url}/{name}")[0]
