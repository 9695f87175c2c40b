"""From sentences to padded batches, and through the model into another language.

B batch, T tokens.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from runyard.nn.beam import beam_search
from runyard.nn.decoding import before_end, generate
from runyard.recipes.umt.model import Translator, Writer
from runyard.recipes.umt.settings import Decoding
from runyard.recipes.umt.texts import END, FIRST_LANGUAGE, PAD, SPECIAL_TOKENS, UNKNOWN, Integers
from runyard.train.batches import Batch


def padded(sentences: Sequence[Sequence[int]], language: int) -> Integers:
    """(B, T): the language's start token, the pieces, the end token and padding."""
    tokens = np.full((len(sentences), 2 + max(map(len, sentences))), PAD, np.int64)
    for row, ids in zip(tokens, sentences, strict=True):
        row[: len(ids) + 2] = [FIRST_LANGUAGE + language, *ids, END]
    return tokens


def paired(
    sources: Sequence[Sequence[int]],
    targets: Sequence[Sequence[int]],
    languages: tuple[int, int],
    held: str | None = None,
) -> Batch:
    inputs = {"source": padded(sources, languages[0]), "target": padded(targets, languages[1])}
    return Batch({**inputs, "languages": languages, "held": held}, sum(len(ids) + 1 for ids in targets))


def length_limit(source_length: int) -> int:
    """Both lengths count the start and the end token."""
    return int(1.5 * source_length + 10)


@torch.no_grad()
def translate(
    model: Translator,
    sentences: Sequence[Sequence[int]],
    languages: tuple[int, int],
    decoding: Decoding,
    *,
    most_pieces: int | None = None,
    **sampling: Any,
) -> list[list[int]]:
    """Without dropout. Greedy, unless `decoding` has a beam or `sampling` has options for `generate`.

    Each sentence has its own limit, so that its translation does not depend on the rest of the batch.
    """
    device, was_training = next(model.parameters()).device, model.training
    source = torch.from_numpy(padded(sentences, languages[0])).to(device)
    limits = torch.tensor(
        [most_pieces + 1 if most_pieces else length_limit(len(ids) + 2) - 1 for ids in sentences]
    )
    prompts = source.new_full((len(sentences), 1), FIRST_LANGUAGE + languages[1])
    allowed = (END, UNKNOWN) if decoding.unknown else (END,)
    banned = [number for number in range(len(SPECIAL_TOKENS)) if number not in allowed]
    model.eval()
    try:
        writer = Writer(model, languages[1])
        task = {
            "condition": model.encode(source, languages[0]),
            "end": END,
            "limits": limits,
            "banned": banned,
        }
        return _decode(writer, prompts, task, decoding, sampling)
    finally:
        model.train(was_training)


def _decode(
    writer: Writer, prompts: torch.Tensor, task: dict[str, Any], decoding: Decoding, sampling: dict[str, Any]
) -> list[list[int]]:
    if decoding.beam_size > 1:
        return beam_search(
            writer, prompts, beam_size=decoding.beam_size, length_penalty=decoding.length_penalty, **task
        )
    options = {"temperature": 0.0, **sampling, **task}
    return before_end(generate(writer, prompts, int(task["limits"].max()), **options), END)
