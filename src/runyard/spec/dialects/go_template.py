"""Beaker's `{{.Env.NAME}}` and `{{.Parameter.name}}`, which its client fills before it parses the file."""

import re

_ACTION = re.compile(
    r"""\{\{-?[ \t]*(?:\.(Env|Parameter)\.(\w+)|index[ \t]+\.(Env|Parameter)[ \t]+"(\w+)")[ \t]*-?\}\}"""
)
OTHER_ACTION = re.compile(r"\{\{-?\s*(?:(?:if|range|with|end|define|template)\b|[^{}\n]{0,80}\.Env\b)")
HIDDEN = re.compile("\ue000(Env|Parameter)\ue000(\\w+)\ue001")


def hide_actions(text: str) -> str:
    """Each action as characters that YAML takes for text, so that no value can change the structure."""
    return _ACTION.sub(lambda match: f"\ue000{match[1] or match[3]}\ue000{match[2] or match[4]}\ue001", text)
