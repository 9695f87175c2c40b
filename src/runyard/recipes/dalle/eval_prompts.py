"""The fixed prompts about shapes on which `prompt_accuracy` is measured. Loads without torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from runyard.data.order import derive_seed
from runyard.data.pictures.shapes import PAIRS, Pair, Prompt, prompt_at


@dataclass(frozen=True)
class Question:
    metric: str
    prompt: Prompt
    seed: int


def pairs_in(captions: Iterable[str]) -> set[Pair] | None:
    """The colours and kinds that go together in the captions. None unless all are about shapes."""
    pairs: set[Pair] = set()
    for caption in captions:
        if (prompt := Prompt.parse(caption)) is None:
            return None
        pairs.update(prompt.pairs)
    return pairs


def questions(
    seen: Sequence[Pair], split: str, ids: Iterable[int], samples: int, total: int
) -> list[Question]:
    """The share that goes with these of a split's samples, so that any batches add up to the same test.

    There are `total` prompts with the pairs that training saw, and half as many with a pair that it never
    did. In both, every second prompt places two shapes.
    """
    unseen = [pair for pair in PAIRS if pair not in seen]
    tests = {"prompt_accuracy": (total, []), "unseen_prompt_accuracy": (total // 2 if unseen else 0, unseen)}
    return [
        Question(
            metric, prompt_at(index, derive_seed(split, metric), seen, one_of), derive_seed(metric, index)
        )
        for row in ids
        for metric, (number, one_of) in tests.items()
        for index in range(row * number // samples, (row + 1) * number // samples)
    ]
