"""A model's chat template: the prompt for a conversation, the text of an answer, and where answers stop."""

import contextlib
import datetime
import functools
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from runyard.base.errors import UserError
from runyard.data.chat.messages import BadRow, Message
from runyard.data.chat.settings import ChatSettings
from runyard.data.hub_tokenizer import load_tokenizer
from runyard.data.text import read_text

Tools = Sequence[dict[str, Any]]

_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_MARK = "Qzmark{}Qz"
_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {"type": "function", "id": "call00001", "function": {"name": "look", "arguments": {"at": "it"}}}
_REMEDY = "Change the data, or use another template: data.template=plain takes every kind of turn."


class ChatTemplate:
    def __init__(self, tokenizer: Any, text: str, origin: str = "the model's own") -> None:
        self.tokenizer = tokenizer
        self.text = text
        self.origin = origin
        self._added = {
            number: token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip()
        }
        self._checked: set[object] = set()

    @classmethod
    def of(cls, tokenizer: Any, settings: ChatSettings) -> Self:
        text, origin = _chosen(tokenizer, settings.template)
        today = datetime.date.fromisoformat(settings.date)
        text = _TODAY.sub(lambda call: _literal(today.strftime(call[2])), text)
        if re.search(r"strftime_now\s*\(", text):
            raise UserError(
                "the chat template asks for the date in a way that cannot be fixed for a run. "
                "Give data.template=FILE a copy that passes strftime_now a literal format."
            )
        for name, value in settings.template_options.items():
            if not re.search(rf"\b{name}\b", text):
                raise UserError(f"data.template_options.{name}: the chat template has no such variable.")
            text = f"{{% set {name} = {name} if {name} is defined else {_literal(value)} %}}\n{text}"
        return cls(tokenizer, text, origin)

    # For generation

    def prompt_ids(self, prompt: str | Sequence[Message], tools: Tools = ()) -> list[int]:
        """What precedes an answer to these messages. A text is continued as it is, without the template."""
        if isinstance(prompt, str):
            ids = self.encode(prompt)
            return ids if ids[:1] == self.start_ids else self.start_ids + ids
        try:
            return self.encode(self.render(prompt, tools, is_prompt=True))
        except BadRow as error:
            raise UserError(str(error)) from None

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """The end-of-turn token first, then others that end an answer."""
        stops = [self._ending[0], self.tokenizer.eos_token_id]
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        with contextlib.suppress(BadRow):
            last = self.encode(self.answer([_QUESTION], call, ()))[-1]
            stops.append(last)
        return [stop for stop in dict.fromkeys(stops) if stop is not None]

    @functools.cached_property
    def control_ids(self) -> list[int]:
        """The added tokens in a plain exchange, which a base model may never have been trained on."""
        ids = [*self.prompt_ids([_QUESTION]), self._ending[0]]
        return sorted(self._added.keys() & ids)

    @functools.cached_property
    def start_ids(self) -> list[int]:
        return _start_ids(self.tokenizer)

    # For training

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(map(int, ids)), clean_up_tokenization_spaces=False))

    def continuation(self, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
        """The answer's ids. They never merge with the prompt's, which generation could not reproduce."""
        ids = self.encode(prompt + answer)
        if ids[: len(prompt_ids)] == prompt_ids:
            return ids[len(prompt_ids) :]
        # Some tokenizers put a space before the start of a text, but not after a special token.
        return self.encode(self._added[self._ending[0]] + answer)[1:]

    def render(self, messages: Sequence[Message], tools: Tools, *, is_prompt: bool) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self.text,
                add_generation_prompt=is_prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise BadRow(f"the chat template fails on this conversation: {reason}. {_REMEDY}") from None
        return str(text)

    def answer(self, before: list[Message], message: Message, tools: Tools, prompt: str = "") -> str:
        """What the model should write after the prompt, through the end-of-turn token."""
        prompt = prompt or self.render(before, tools, is_prompt=True)
        text = self._added_by(before, message, tools, prompt)
        without_system = [each for each in before if each["role"] != "system"]
        if text is None and without_system and without_system != before:
            # Mistral's templates leave the system prompt out once it has been answered.
            shorter = self.render(without_system, tools, is_prompt=True)
            text = self._added_by(without_system, message, tools, shorter)
        end_id, tail, through_end = self._ending
        if text is None:
            text = _bare_answer(message, prompt) + tail
        if tail and text.endswith(tail):
            return text.removesuffix(tail) + through_end
        is_closed = any(last in self._added for last in self.encode(text.rstrip()[-100:])[-1:])
        return text.rstrip() if is_closed and "tool_calls" in message else text + self._added[end_id]

    def check_keeps(self, messages: list[Message], tools: Tools) -> None:
        """Refuse a template that leaves one of these messages, or the tools, out of the prompt."""
        shape = (bool(tools), *((message["role"], "tool_calls" in message) for message in messages))
        if shape in self._checked:
            return
        marked, lost = [], {}
        for number, message in enumerate(messages, 1):
            mark = _MARK.format(number)
            if calls := message.get("tool_calls"):
                lost[mark] = "tool calls"
                marked.append(message | {"tool_calls": [_renamed(calls[0], mark), *calls[1:]]})
            else:
                lost[mark] = f"message {number}, of the role '{message['role']}'"
                marked.append(message | {"content": mark})
        if tools:
            lost = {_MARK.format(0): "the tools", **lost}
            tools = [_renamed(tools[0], _MARK.format(0)), *tools[1:]]
        prompt = self.render(marked, tools, is_prompt=True)
        for mark, what in lost.items():
            if mark not in prompt:
                raise BadRow(f"the chat template leaves out {what}. {_REMEDY}")
        self._checked.add(shape)

    @functools.cached_property
    def identity(self) -> str:
        """Differs where the same row could give other ids."""
        import transformers

        self.encode("")  # which clears the truncation and padding that other calls leave set
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        parts = [
            rules,
            self.tokenizer.special_tokens_map,
            self.start_ids,
            self.text,
            transformers.__version__,
        ]
        return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()

    def _added_by(self, before: list[Message], message: Message, tools: Tools, prompt: str) -> str | None:
        """None if the template changes the prompt once it is answered, or drops part of the answer."""
        whole = self.render([*before, message], tools, is_prompt=False)
        if not whole.startswith(prompt):
            return None
        text = whole[len(prompt) :]
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        parts = [*re.split("</?think>", message["content"]), message.get("reasoning_content", ""), *names]
        squeezed = "".join(text.split())  # templates trim, and move the line breaks around reasoning
        return text if all("".join(part.split()) in squeezed for part in parts) else None

    @functools.cached_property
    def _ending(self) -> tuple[int, str, str]:
        """The end-of-turn token, all that follows an answer, and the part of that which is trained."""
        mark = _MARK.format(0)
        try:
            whole = self.render([_QUESTION, {"role": "assistant", "content": mark}], (), is_prompt=False)
        except BadRow as error:
            raise UserError(str(error).replace("this conversation", "a question and its answer")) from None
        if mark not in whole:
            raise UserError(f"the chat template leaves out the assistant's answers. {_REMEDY}")
        tail = whole.rpartition(mark)[2]
        for number in self.encode(tail):
            if number in self._added:
                return number, tail, "".join(tail.partition(self._added[number])[:2])
        if self.tokenizer.eos_token_id is None:
            raise UserError(
                "neither the chat template nor the tokenizer has a token that ends an answer. "
                "Give the tokenizer an eos_token."
            )
        return self.tokenizer.eos_token_id, tail, tail.rstrip() + self.tokenizer.eos_token


def _chosen(tokenizer: Any, setting: str | None) -> tuple[str, str]:
    if setting == "plain" or (setting is None and not tokenizer.chat_template):
        start = "{{- bos_token -}}\n" if _start_ids(tokenizer) else ""
        text = start + Path(__file__).with_name("plain.jinja").read_text("utf-8")
        return text, "plain" if setting else "plain, since the model has none"
    if setting is None:
        return tokenizer.get_chat_template(), "the model's own"
    if os.path.isfile(setting):
        return "".join(read_text(Path(setting))), setting
    if setting.endswith((".jinja", ".j2", ".txt")):
        raise UserError(f"data.template: {setting} does not exist.")
    lender = load_tokenizer(setting)
    if not lender.chat_template:
        raise UserError(f"data.template: {setting} has no chat template.")
    return lender.get_chat_template(), f"that of {setting}"


def _start_ids(tokenizer: Any) -> list[int]:
    """The BOS token, if the tokenizer puts one before a text."""
    return [first for first in tokenizer.encode("a")[:1] if first == tokenizer.bos_token_id]


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _renamed(item: dict[str, Any], name: str) -> dict[str, Any]:
    return item | {"function": item["function"] | {"name": name}}


def _bare_answer(message: Message, prompt: str) -> str:
    """The content itself, for a template whose own version of it does not follow its prompt."""
    if "tool_calls" in message:
        raise BadRow(f"the chat template leaves out a tool call, or the text beside it. {_REMEDY}")
    content: str = message["content"]
    is_thinking = prompt.rstrip().endswith("<think>")
    if reasoning := message.get("reasoning_content"):
        if not is_thinking:
            raise BadRow(f"the chat template leaves out an answer's reasoning. {_REMEDY}")
        return f"{reasoning}\n</think>\n\n{content}"
    return content.removeprefix("<think>").lstrip("\n") if is_thinking else content
