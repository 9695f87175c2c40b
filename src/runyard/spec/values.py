"""Setting values: how text becomes one, and trees of them addressed by dotted keys."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Tree = dict[str, Any]

_INTEGER = re.compile(r"[-+]?(?:0|[1-9](?:_?[0-9]){0,100})")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]+)?")
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys(("null", "Null", "NULL", "~"), None),
}


@dataclass(frozen=True, slots=True)
class Spelled:
    """A value written otherwise than runyard would write it, such as `3e-4`. Commands get `text`."""

    value: Any
    text: str


def parse_scalar(text: str) -> Any:
    """Unquoted text as a number, boolean, null or text. `3e-4` is a number; `007` and `no` are text."""
    value: Any
    if text in _WORDS:
        value = _WORDS[text]
    elif _INTEGER.fullmatch(text):
        value = int(text)
    elif _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        value = float(text)
    else:
        return text
    return spelled(value, text)


def spelled(value: Any, text: str) -> Any:
    """`value`, remembering `text` only where that is not how it would be written anyway."""
    return value if as_text(value) == text else Spelled(value, text)


def plain(value: Any) -> Any:
    """A copy made of ordinary dicts, lists and scalars."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return plain(value.value) if isinstance(value, Spelled) else value


def as_text(value: Any) -> str:
    """The text that a program receives for a value."""
    if isinstance(value, str):
        return value
    if isinstance(value, Spelled):
        return value.text
    if type(value) in (int, float):
        return repr(value)
    return json.dumps(plain(value), ensure_ascii=False, separators=(",", ":"))


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def flatten(tree: Mapping[str, Any]) -> Tree:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    return dict(leaves(tree))


def lookup(tree: Mapping[str, Any], key: str) -> Any:
    """The value at a dotted key. A name that itself holds dots is found too. Raises KeyError."""
    if key in tree:
        return tree[key]
    for head, rest in _branches(tree, key):
        try:
            return lookup(tree[head], rest)
        except KeyError:
            continue
    raise KeyError(key)


def _branches(tree: Mapping[str, Any], key: str) -> Iterator[tuple[str, str]]:
    """Each way to split a dotted key into the name of a mapping in `tree` and the rest."""
    dot = -1
    while (dot := key.find(".", dot + 1)) >= 0:
        if isinstance(tree.get(key[:dot]), dict):
            yield key[:dot], key[dot + 1 :]


def has_key(tree: Mapping[str, Any], key: str) -> bool:
    return key in tree or (
        "." in key and any(has_key(tree[head], rest) for head, rest in _branches(tree, key))
    )


def assign(tree: Mapping[str, Any], key: str, value: Any) -> Tree:
    """A tree with `value` at a dotted key. `tree` is unchanged, and shares what was not touched."""
    if key not in tree:
        for head, rest in _branches(tree, key):
            if has_key(tree[head], rest):
                return {**tree, head: assign(tree[head], rest, value)}
    head, _, rest = key.partition(".")
    branch = tree.get(head)
    if not rest or key in tree or (branch is not None and not isinstance(branch, dict)):
        return {**tree, key: value}
    return {**tree, head: assign(branch or {}, rest, value)}


def without(tree: Mapping[str, Any], key: str) -> Tree:
    """A tree that lacks a dotted key."""
    head, _, rest = key.partition(".")
    if key not in tree and isinstance(tree.get(head), dict):
        return {**tree, head: without(tree[head], rest)}
    return {name: value for name, value in tree.items() if name != key}


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> Tree:
    """`over` laid on `base`, mapping by mapping."""
    merged = dict(base)
    for key, value in over.items():
        both_mappings = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_mappings else value
    return merged


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def to_json(value: Any) -> Any:
    """A tree with each `Spelled` value written out."""
    if isinstance(value, Spelled):
        return {"$text": value.text, "$value": to_json(value.value)}
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, list) else value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() == {"$text", "$value"}:
            return Spelled(from_json(value["$value"]), value["$text"])
        return {key: from_json(item) for key, item in value.items()}
    return [from_json(item) for item in value] if isinstance(value, list) else value
