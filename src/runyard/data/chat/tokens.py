"""From a record to sequences of tokens, with the mask of those that are trained."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runyard.data.chat.messages import BadRow, Message
from runyard.data.chat.records import Record
from runyard.data.chat.template import ChatTemplate, Tools

TOO_LONG = "the prompt fills model.context"
_PIECE_CHARACTERS = 1 << 16


class Tokens(NamedTuple):
    ids: NDArray[np.int64]
    trained: NDArray[np.bool_]  # whether each is a target; the first never is

    def last_answer(self) -> tuple[list[int], list[int]]:
        """The ids before the last run of targets, and that run."""
        start = int(np.flatnonzero(~self.trained)[-1]) + 1
        return self.ids[:start].tolist(), self.ids[start:].tolist()


Sample = tuple[Tokens, ...]


class Dropped(Exception):
    """Why a well-formed row has nothing to train on."""


def sample_of(record: Record, template: ChatTemplate, context: int) -> tuple[Sample, bool]:
    """The record's sequences, each cut to the context, and whether that cost any target."""
    sequences, is_cut = [], False
    for answer in record.answers:
        if record.is_chat:
            whole = _conversation(record.prompt, answer, record.tools, template, context)
        else:
            whole = [_completion(record.prompt, answer, template)]
        is_cut |= any(len(each.ids) > context for each in whole)
        kept = [_cut(each, context) for each in whole if each.trained[:context].any()]
        if not kept:
            raise Dropped(TOO_LONG)
        if len(record.answers) > 1 and len(kept) > 1:
            raise BadRow("an answer has several turns, which this chat template cannot put in one sequence.")
        sequences += kept
    if len(record.answers) > 1 and np.array_equal(sequences[0].ids, sequences[1].ids):
        raise Dropped("the two answers are the same" + " within model.context" * is_cut)
    return tuple(sequences), is_cut


def question_of(record: Record) -> bytes:
    """Rows that ask the same must be on one side of a split."""
    asked = [*record.prompt, *record.answers[0]][:-1] if record.is_chat else record.prompt
    return json.dumps(asked or record.answers, sort_keys=True, default=str).encode()


def windows(text: Iterable[str], template: ChatTemplate, context: int) -> Iterator[Tokens]:
    """A document of any length. Each window starts at the last token of the one before."""
    ids, is_first = [], True
    for piece in _between_words(text):
        ids += (
            template.prompt_ids(piece)
            if is_first
            else template.continuation("a", template.encode("a"), piece)
        )
        is_first = False
        starts = range(0, len(ids) - context, context - 1)
        yield from (_tokens(ids[start : start + context], 1) for start in starts)
        ids = ids[len(starts) * (context - 1) :]
    ids = _ended(ids, template)
    for start in range(0, len(ids) - 1, context - 1):
        yield _tokens(ids[start : start + context], 1)


def _between_words(text: Iterable[str]) -> Iterator[str]:
    """Pieces of bounded size, which end where no token spans the cut, if there is such a place."""
    rest = ""
    for block in text:
        rest, start = rest + block, 0
        while len(rest) - start > _PIECE_CHARACTERS:
            piece = rest[start : start + _PIECE_CHARACTERS]
            piece = piece[: piece.rfind(" ")].rstrip() or piece
            yield piece
            start += len(piece)
        rest = rest[start:]
    yield rest


def _conversation(
    prompt: list[Message], answer: list[Message], tools: Tools, template: ChatTemplate, context: int
) -> list[Tokens]:
    """Each answer follows the very ids that generation would see. Answers share a sequence where they can."""
    given = [*prompt, *answer]
    messages = [{key: value for key, value in message.items() if key != "trained"} for message in given]
    turns = [
        turn
        for turn in range(max(1, len(prompt)), len(given))
        if given[turn]["role"] == "assistant" and given[turn].get("trained", True)
    ]
    if not turns:
        raise Dropped("there is no answer")
    if not all(messages[turn]["content"].strip() or "tool_calls" in messages[turn] for turn in turns):
        raise Dropped("an answer is empty")
    if any(each["role"] == "user" and not each["content"].strip() for each in messages[: turns[-1]]):
        raise Dropped("a user's message is empty")
    template.check_keeps(messages[: turns[-1]], tools)
    sequences: list[Tokens] = []
    for turn in turns:
        text = template.render(messages[:turn], tools, is_prompt=True)
        ids = template.encode(text)
        reply = template.answer(messages[:turn], messages[turn], tools, text)
        tokens = _tokens(ids + template.continuation(text, ids, reply), len(ids))
        if sequences and sequences[-1].ids.tolist() == ids[: len(sequences[-1].ids)]:
            earlier = sequences.pop().trained
            tokens.trained[: len(earlier)] = earlier
        sequences.append(tokens)
        if len(ids) >= context:
            break
    return sequences


def _completion(prompt: str, answer: str, template: ChatTemplate) -> Tokens:
    if not answer.strip():
        raise Dropped("an answer is empty")
    ids = template.prompt_ids(prompt)
    return _tokens(
        _ended(ids + template.continuation(prompt, template.encode(prompt), answer), template), len(ids)
    )


def _ended(ids: list[int], template: ChatTemplate) -> list[int]:
    end = template.tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def _tokens(ids: list[int], untrained: int) -> Tokens:
    return Tokens(np.array(ids, np.int64), np.arange(len(ids)) >= max(1, untrained))


def _cut(tokens: Tokens, context: int) -> Tokens:
    end = int(np.flatnonzero(tokens.trained[:context])[-1]) + 1
    return Tokens(tokens.ids[:end], tokens.trained[:end])
