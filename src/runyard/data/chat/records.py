"""Tells from its columns what a row holds: a conversation, a completion, a preference or plain text."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError, did_you_mean
from runyard.data.chat.messages import BadRow, Message, as_messages, as_text, as_tools, parsed
from runyard.data.chat.settings import ChatSettings, Columns, Objective
from runyard.data.formats import Row, format_of, read_rows

_OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "instruction": ("question",),
    "input": ("context",),
    "output": ("response", "answer"),
    "system": ("system_prompt",),
    "tools": ("functions",),
}
_ANSWER_COLUMNS = ("messages", "output", "completion", "chosen", "text")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[?\s*\{.*["'](role|from)["']\s*:""", re.DOTALL)


@dataclass(frozen=True)
class Record:
    """A prompt with one answer, or with the chosen and the rejected one. All are messages, or all texts."""

    format: str
    prompt: Any
    answers: list[Any]
    tools: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)


def rows_in(path: Path, settings: ChatSettings) -> Iterator[Row]:
    """A table's header is known by an answer's column, since a title may stand above it."""
    if format_of(path) in ("csv", "tsv"):
        mapped = [name for name in settings.columns.model_dump().values() if name]
        usual = [name for key in _ANSWER_COLUMNS for name in (key, *_OTHER_NAMES.get(key, ()))]
        headers = []
        for name in mapped[:1] or usual:
            with contextlib.suppress(UserError, StopIteration):
                headers.append((next(read_rows(path, [name], settings.encoding)).number, name))
        if headers:
            return read_rows(path, [min(headers)[1]], settings.encoding)
    return read_rows(path, (), settings.encoding)


def record_of(row: Row, columns: Columns, objective: Objective) -> Record:
    cells = _cells(row, columns)
    tools = as_tools(cells["tools"]) if cells.get("tools") else []
    is_preference = "chosen" in cells and "rejected" in cells
    if objective == "dpo":
        if not is_preference:
            raise BadRow(
                f"objective=dpo needs the columns 'chosen' and 'rejected', and {_has(row)}. "
                "Name yours with data.columns.chosen=NAME data.columns.rejected=NAME."
            )
        return Record("preferences", *_preference(cells), tools)
    if objective == "text" and "text" in cells:
        return Record("text", "", [as_text(cells["text"], "'text'")])
    if is_preference and "output" not in cells and "completion" not in cells:
        prompt, answers = _preference(cells)
        return Record("chosen answers", prompt, answers[:1], tools)
    if "messages" in cells:
        messages = _with_system(cells, as_messages(cells["messages"], "messages"))
        return Record("messages", [], [_with_answer(cells, messages)], tools)
    if "completion" in cells and ("prompt" in cells or "instruction" in cells):
        return Record("prompt and completion", *_alike(_prompt(cells), [cells["completion"]]), tools)
    if "output" in cells and cells.keys() & {"instruction", "input", "prompt"}:
        history, question = _history(cells), _instruction(cells)
        answer = _said("assistant", as_text(cells["output"], "'output'"))
        return Record("instructions", [], [_with_system(cells, [*history, question, answer])], tools)
    if "text" in cells:
        raise BadRow(
            f"{_has(row)}, with no answer to train on. To train on all of 'text', add objective=text."
        )
    raise BadRow(
        f"{_has(row)}, which is not a known format. "
        "A row needs 'messages', 'conversations', 'instruction' and "
        "'output', 'prompt' and 'completion', or 'text'. Name other columns with, for example, "
        "data.columns.instruction=NAME data.columns.output=NAME."
    )


def _has(row: Row) -> str:
    names = [f"'{name[:40]}'" for name, value in row.values.items() if value is not None]
    return f"this row has {', '.join(names[:12]) or 'no values'}"


def _cells(row: Row, columns: Columns) -> dict[str, Any]:
    """The row's values under the names of `Columns`."""
    kind = format_of(row.path)
    values = _without_nulls(row.values) if kind == "parquet" else row.values
    try:
        json.dumps(values, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(error.object[error.start]):04x}"
        raise BadRow(f"{half} is half of a character, and its other half is missing.") from None
    folded = {name.strip().casefold(): value for name, value in values.items() if value is not None}
    mapped = {key: name for key, name in vars(columns).items() if name}
    cells = {}
    for key, name in mapped.items():
        if name.casefold() in folded:
            cells[key] = values.get(name, folded[name.casefold()])
        elif key not in ("input", "system", "history", "tools"):
            raise BadRow(f"there is no '{name}' for data.columns.{key}. {did_you_mean(name, list(folded))}")
    taken = {name.casefold() for name in mapped.values()}
    # Columns that the user names say which format is meant.
    rivals = set(_ANSWER_COLUMNS) if mapped.keys() & {"messages", "output", "completion", "text"} else set()
    if "prompt" in mapped or "instruction" in mapped:
        rivals |= {"prompt", "instruction", "messages"}
    listed = {"messages", *_OTHER_NAMES["messages"]}
    has_messages = "messages" in mapped or ("messages" not in rivals and bool(listed & folded.keys()))
    for key in vars(columns).keys() - mapped.keys() - (rivals - {"chosen"}):
        names = [name for name in (key, *_OTHER_NAMES.get(key, ())) if name in folded and name not in taken]
        if names:
            cells[key] = folded[names[0]]
        if key in ("instruction", "input") and names[1:] and not has_messages:
            cells[key] = _fuller(names[0], names[1], folded)
    if kind in ("csv", "tsv"):
        for key in cells.keys() & {"prompt", "completion", "chosen", "rejected"}:
            if _MESSAGES_AS_TEXT.match(cells[key]):
                cells[key] = parsed(cells[key], f"'{key}'")
    return cells


def _fuller(first: str, second: str, values: dict[str, Any]) -> Any:
    """Of two columns that can hold the same part of a prompt, the one that leaves nothing out."""
    for name, other in ((first, second), (second, first)):
        if str(values[other]).strip() in str(values[name]):
            return values[name]
    raise BadRow(
        f"this row has both '{first}' and '{second}', and one would be left out of the prompt. Choose with "
        "data.columns.instruction=NAME, and name a column that follows it with data.columns.input=NAME."
    )


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _with_system(cells: dict[str, Any], messages: list[Message]) -> list[Message]:
    if not cells.get("system"):
        return messages
    system = as_text(cells["system"], "'system'")
    if not messages or messages[0]["role"] != "system":
        return [_said("system", system), *messages]
    if system.strip() not in messages[0]["content"]:
        raise BadRow("this row has a system prompt in its messages, and another in a column. Remove one.")
    return messages


def _with_answer(cells: dict[str, Any], messages: list[Message]) -> list[Message]:
    """A column beside the messages holds their missing last turn, or else repeats some of that turn."""
    answer = cells.get("output", cells.get("completion", ""))
    if answer == "" or not messages:
        return messages
    _, [turns] = _alike(messages, [answer])
    if messages[-1]["role"] != "assistant":
        return [*messages, *turns]
    if turns and turns[-1]["content"].strip() not in messages[-1]["content"]:
        raise BadRow(
            "this row's messages end with an answer, and another column has a different one, which would be "
            "left out. To train on the messages alone, name their column with data.columns.messages=NAME."
        )
    return messages


def _instruction(cells: dict[str, Any]) -> Message:
    keys = ("instruction" if "instruction" in cells else "prompt", "input")
    return _said("user", "\n".join(filter(None, (as_text(cells.get(key, ""), f"'{key}'") for key in keys))))


def _history(cells: dict[str, Any]) -> list[Message]:
    pairs = parsed(cells.get("history") or [], "'history'")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("'history' must be a list of pairs, each an instruction and its answer.")
    texts = (as_text(text, "each turn of 'history'") for pair in pairs for text in pair)
    return list(map(_said, itertools.cycle(["user", "assistant"]), texts))


def _prompt(cells: dict[str, Any]) -> str | list[Message] | None:
    if isinstance(cells.get("prompt"), list | dict):
        return _with_system(cells, as_messages(cells["prompt"], "prompt"))
    if "prompt" in cells and not any(map(cells.get, ("system", "history", "tools"))):
        return _instruction({"prompt": cells["prompt"], "input": cells.get("input", "")})["content"]
    if cells.keys() & {"prompt", "instruction", "input"}:
        return _with_system(cells, [*_history(cells), _instruction(cells)])
    if "messages" in cells:
        return _with_system(cells, as_messages(cells["messages"], "messages"))
    return None


def _alike(prompt: Any, answers: list[Any]) -> tuple[Any, list[Any]]:
    """If one of them is messages, the others become messages too."""
    if not any(isinstance(part, list | dict) for part in (prompt, *answers)):
        return prompt, [as_text(answer, "the answer") for answer in answers]
    return [_said("user", prompt)] if isinstance(prompt, str) else prompt, [
        as_messages(answer, "the answer")
        if isinstance(answer, list | dict)
        else [_said("assistant", as_text(answer, "the answer"))]
        for answer in answers
    ]


def _preference(cells: dict[str, Any]) -> tuple[Any, list[Any]]:
    prompt, answers = _alike(_prompt(cells), [cells["chosen"], cells["rejected"]])
    chosen, rejected = answers
    if isinstance(chosen, str):
        if prompt is not None:
            return prompt, answers
        common = os.path.commonprefix(answers)  # noqa: RUF071 (they are not paths)
        shared = max(common.rfind(" "), common.rfind("\n") + 1, 0)  # not inside a word
    elif prompt is not None and (not chosen or chosen[0]["role"] == "assistant"):
        return prompt, answers
    else:  # whole conversations, whether or not another column repeats their prompt
        pairs = zip(chosen[:-1], rejected[:-1], strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    if not shared:
        raise BadRow("there is no prompt, and 'chosen' and 'rejected' have no common start to serve as one.")
    start = chosen[:shared] if isinstance(chosen, str) else _with_system(cells, chosen[:shared])
    return start, [chosen[shared:], rejected[shared:]]
