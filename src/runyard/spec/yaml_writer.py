"""Writes a tree as YAML that `load_yaml` reads back with the same values and spellings."""

import re
from typing import Any

import yaml

from runyard.spec.values import Spelled, as_text, parse_scalar

_TEXT = "tag:yaml.org,2002:str"
_MENDED_ON_READING = re.compile("[\u00a0\u2002-\u200b\u202f\u2060\ufeff“‘]")


def dump_yaml(tree: Any) -> str:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    node = _node(tree, yaml.resolver.Resolver())
    text = yaml.serialize(node, Dumper=dumper, allow_unicode=True, width=1 << 30)
    return yaml.serialize(node, Dumper=dumper, width=1 << 30) if _MENDED_ON_READING.search(text) else text


def _node(value: Any, resolver: Any) -> yaml.Node:
    if isinstance(value, Spelled) and parse_scalar(value.text) != value:
        value = value.value
    if isinstance(value, dict):
        pairs = [(_node(key, resolver), _node(item, resolver)) for key, item in value.items()]
        return yaml.MappingNode("tag:yaml.org,2002:map", pairs, flow_style=False)
    if isinstance(value, list):
        is_short = not any(isinstance(item, dict) for item in value) and len(as_text(value)) < 90
        return yaml.SequenceNode(
            "tag:yaml.org,2002:seq", [_node(item, resolver) for item in value], flow_style=is_short
        )
    if not isinstance(value, str):  # with the tag that YAML 1.1 would give the text, so that none is written
        return yaml.ScalarNode(
            resolver.resolve(yaml.ScalarNode, as_text(value), (True, False)), as_text(value)
        )
    if re.search(r"[ \t](?:\n|$)|\t", value):
        return yaml.ScalarNode(_TEXT, value, style='"')
    return yaml.ScalarNode(
        _TEXT, value, style="|" if "\n" in value else None if parse_scalar(value) == value else "'"
    )
