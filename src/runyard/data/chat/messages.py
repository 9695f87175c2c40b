"""Brings messages, tool calls and tools, as data sets spell them, into the form that templates take."""

import json
from typing import Any

from runyard.base.errors import did_you_mean

Message = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}
_REASONING = ("reasoning_content", "thinking", "reasoning")


class BadRow(Exception):
    """What is wrong with a row. Whoever knows its file and line adds them."""


def as_text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise BadRow(f"{what} must be text, not {json.dumps(value, default=str)[:60]}.")
    return str(value)


def parsed(value: Any, what: str) -> Any:
    """A table's cell holds a list or an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{what} is text, and not valid JSON ({error}).") from None


def as_messages(value: Any, column: str) -> list[Message]:
    """Each has `role` and `content`, and `trained` if the row says whether to train on it."""
    value = parsed(value, f"'{column}'")
    items = value if isinstance(value, list) else [value]
    return [_message(item, f"message {number} of '{column}'") for number, item in enumerate(items, 1)]


def as_tools(value: Any) -> list[dict[str, Any]]:
    value = parsed(value, "'tools'")
    tools = value if isinstance(value, list) else [value]
    return [{"type": "function", "function": _function(tool, "each of 'tools'")} for tool in tools]


def _message(item: Any, what: str) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f'{what} must be an object such as {{"role": "user", "content": "Hello"}}.')
    item = {key: value for key, value in item.items() if value is not None}
    speaker = item.get("role", item.get("from"))
    if not isinstance(speaker, str):
        raise BadRow(f"{what} has no 'role' or 'from'.")
    speaker = speaker.strip().lower()
    if speaker not in _ROLES:
        known = did_you_mean(speaker, ["system", "user", "assistant", "tool"])
        raise BadRow(f"{what} has the unknown role '{speaker[:40]}'. {known}")
    content = item.get("content", item.get("value"))
    calls = item.get("tool_calls") or item.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    if content is None and not calls:
        raise BadRow(f"{what} has no 'content' or 'value'.")
    message: Message = {"role": _ROLES[speaker], "content": _content(content, what)}
    if calls:
        calls = parsed(calls, f"the tool call in {what}")
        message["tool_calls"] = [
            _call(call, what) for call in (calls if isinstance(calls, list) else [calls])
        ]
    if reasoning := next(filter(None, map(item.get, _REASONING)), None):
        message["reasoning_content"] = as_text(reasoning, f"the reasoning of {what}")
    if (weight := item.get("weight", item.get("train"))) is not None:
        if weight not in (0, 1):
            raise BadRow(f"the weight of {what} must be 0 or 1.")
        message["trained"] = bool(weight)
    return message | {key: item[key] for key in ("name", "tool_call_id") if key in item}


def _content(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return "" if content is None else as_text(content, f"the content of {what}")
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise BadRow(f"{what} has a part that is not text. Pictures and sound cannot be trained on.")
    return "".join(as_text(part.get("text"), f"each part of {what}") for part in content)


def _call(call: Any, what: str) -> dict[str, Any]:
    function = _function(call, f"the tool call in {what}")
    # As an object, since templates would quote a text again.
    arguments = parsed(function.get("arguments") or {}, f"'arguments' in {what}")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}, **identity}


def _function(item: Any, what: str) -> dict[str, Any]:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} must be an object with a 'name'.")
    return function
