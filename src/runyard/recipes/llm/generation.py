"""Generates answers with the template and the stop tokens of training."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from runyard.base.pulse import pulse
from runyard.data.chat.template import ChatTemplate
from runyard.recipes.llm.network import Network, depends_on_length
from runyard.recipes.llm.settings import Evaluation

_SPARE_TOKENS = 8  # the same text may come in other tokens

Watcher = Callable[[int, list[int]], bool]
"""Gets a prompt's number and its answer so far, and says whether to give that one up."""


def generate(
    network: Network,
    prompts: Sequence[list[int]],
    stop_ids: list[int],
    length: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    watch: Watcher = lambda _number, _answer: False,
) -> list[list[int]]:
    """Each answer's ids, with the stop token if it reached one."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[stop_ids[0]] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    drawing = {"temperature": temperature, "top_k": top_k or 0, "top_p": top_p} if temperature else {}
    settings = GenerationConfig(
        max_new_tokens=length,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        do_sample=bool(drawing),
        use_cache=True,
        **drawing,
    )
    answers = _Answers(len(prompts), stop_ids, watch)
    with network.plain() as model:
        model.generate(
            input_ids=ids.to(network.device),
            attention_mask=mask.to(network.device),
            generation_config=settings,
            stopping_criteria=StoppingCriteriaList([answers]),
        )
    return answers.ids


class _Answers(StoppingCriteria):
    def __init__(self, count: int, stop_ids: list[int], watch: Watcher) -> None:
        self.ids: list[list[int]] = [[] for _ in range(count)]
        self._stop_ids, self._watch, self._done = stop_ids, watch, [False] * count

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        pulse("evaluate")
        for number, token in enumerate(input_ids[:, -1].tolist()):
            if not self._done[number]:
                self.ids[number].append(token)
                self._done[number] = token in self._stop_ids or self._watch(number, self.ids[number])
        return torch.tensor(self._done, device=input_ids.device)


def text_of(answer: list[int], template: ChatTemplate) -> str:
    return template.decode(answer[:-1] if answer and answer[-1] in template.stop_ids else answer)


def exact_matches(
    network: Network, template: ChatTemplate, cases: list[tuple[list[int], list[int]]], settings: Evaluation
) -> list[bool]:
    """For each prompt and its right answer, whether the likeliest tokens give that answer's text."""
    pattern = settings.answer_pattern
    length = settings.length if pattern else max(len(answer) for _, answer in cases) + _SPARE_TOKENS
    length = min(length, network.limit - max(len(prompt) for prompt, _ in cases))
    is_cramped = length < max(len(answer) for _, answer in cases) and length != settings.length
    if len(cases) > 1 and (is_cramped or depends_on_length(network.model.config, network.context)):
        return [exact_matches(network, template, [case], settings)[0] for case in cases]
    wanted = [text_of(answer, template).strip() for _, answer in cases]

    def has_strayed(number: int, answer: list[int]) -> bool:
        so_far = template.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}").strip()
        return not pattern and not wanted[number].startswith(so_far)

    answers = generate(network, [prompt for prompt, _ in cases], template.stop_ids, length, watch=has_strayed)
    texts = [text_of(answer, template).strip() for answer in answers]
    if pattern:
        finals = [final_answer(text, pattern) for text in texts]
        return [
            final is not None and final == final_answer(right, pattern)
            for final, right in zip(finals, wanted, strict=True)
        ]
    return [
        text == right and answer[-1] in template.stop_ids
        for text, right, answer in zip(texts, wanted, answers, strict=True)
    ]


def final_answer(text: str, pattern: str) -> str | None:
    matches = list(re.finditer(pattern, text))
    return (matches[-1][min(1, matches[-1].re.groups)] or "").strip() if matches else None
