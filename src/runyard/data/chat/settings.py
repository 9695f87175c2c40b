"""The `data` settings of recipes that read conversations. Loads without torch or numpy."""

import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StringConstraints

from runyard.spec.settings import Encoding, PathOrName, Settings

Objective = Literal["sft", "dpo", "text"]
_Identifier = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


def _iso_date(text: str) -> str:
    try:
        return datetime.date.fromisoformat(text).isoformat()
    except ValueError:
        raise ValueError(f"'{text}' is not a day such as 2025-01-31") from None


class Columns(Settings):
    messages: str | None = None
    """The column with a list of messages, where it is not `messages` or `conversations`."""
    instruction: str | None = None
    """The column with the user's message, which goes through the chat template."""
    input: str | None = None
    """The column with text that follows the instruction on a new line."""
    output: str | None = None
    """The column with the assistant's answer to the instruction."""
    system: str | None = None
    """The column with a system prompt."""
    history: str | None = None
    """The column with earlier pairs of instruction and answer."""
    prompt: str | None = None
    """The column with messages, or with a text that is continued as it is, without the chat template."""
    completion: str | None = None
    """The column with what follows the prompt."""
    chosen: str | None = None
    """The column with the preferred answer."""
    rejected: str | None = None
    """The column with the other answer."""
    tools: str | None = None
    """The column with the tools that may be called."""
    text: str | None = None
    """The column with plain text."""


class ChatSettings(Settings):
    columns: Columns = Field(default_factory=Columns)
    template: PathOrName | None = None
    """A Jinja file, a model whose chat template to use, or `plain`. `null` is the model's, else `plain`."""
    template_options: dict[_Identifier, bool | int | str] = Field(default_factory=dict)
    """Variables for the template, such as `{enable_thinking: false}`."""
    date: Annotated[str, AfterValidator(_iso_date)] = "2025-01-01"
    """The day that a template prints as today."""
    encoding: Encoding = "utf-8"
    """Of the data files. A byte-order mark overrides it."""
