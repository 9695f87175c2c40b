"""Replays a forward and backward pass as one CUDA graph, since small models wait on kernel launches.

A replay gives the bits of the pass itself, dropout included. So it does not matter at which step a run, or
its resume, starts to replay.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

Pass = Callable[[Mapping[str, Any]], Mapping[str, Tensor]]
"""From the model's inputs to its detached results. It adds to the weights' gradients."""

_MOST_GRAPHS = 4
_REMEMBERED = 16  # kinds of pass that have been seen once


class Replayer:
    """Runs each kind of pass plainly once, records it the second time, and replays it from then on."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = list(weights)
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: list[Hashable] = []
        self._may_record = True

    def run(self, work: Pass, inputs: Mapping[str, Any], *constants: object) -> Mapping[str, Tensor]:
        """`work(inputs)`. `constants` are the other plain values that `work` depends on."""
        kind = _kind(inputs, constants)
        if kind not in self._graphs:
            if kind is None or not self._should_record(kind):
                return work(inputs)
            self._graphs[kind] = _Graph(work, inputs, self._weights)
        return self._graphs[kind].replay(inputs)

    def _should_record(self, kind: Hashable) -> bool:
        if kind not in self._seen:
            self._seen = [*self._seen[-_REMEMBERED:], kind]
            return False
        self._may_record = self._may_record and len(self._graphs) < _MOST_GRAPHS and self._has_room()
        return self._may_record

    def _has_room(self) -> bool:
        """A graph keeps its memory. Evaluation, the moments and a second set of gradients need their own."""
        held = torch.cuda.memory_allocated()
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - held
        passing = torch.cuda.max_memory_allocated() - held
        return free > 2 * passing + 4 * sum(weight.nbytes for weight in self._weights)


class _Graph:
    def __init__(self, work: Pass, inputs: Mapping[str, Any], weights: list[Tensor]) -> None:
        self._inputs = {name: value.clone() for name, value in inputs.items() if isinstance(value, Tensor)}
        earlier = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._results = work({**inputs, **self._inputs})
        self._gradients = [(weight, weight.grad) for weight in weights if weight.grad is not None]
        for weight, gradient in zip(weights, earlier, strict=True):
            weight.grad = gradient

    def replay(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        for name, place in self._inputs.items():
            place.copy_(inputs[name])
        sums, terms = [], []
        for weight, gradient in self._gradients:
            if (total := weight.grad) is None:
                weight.grad = gradient
                continue
            if total is gradient:  # an earlier micro-batch's, which this replay is about to overwrite
                total = weight.grad = gradient.clone()
            sums.append(total)
            terms.append(gradient)
        self._graph.replay()
        if sums:
            torch._foreach_add_(sums, terms)
        return {name: value.clone() for name, value in self._results.items()}


def _kind(inputs: Mapping[str, Any], constants: tuple[object, ...]) -> Hashable | None:
    """All that a graph fixes. None if an input is neither a tensor on the GPU nor a plain value."""
    parts: list[Hashable] = [repr(constants)]
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.is_cuda:
            parts.append((name, value.shape, value.stride(), value.dtype))
        elif isinstance(value, int | float | str | None):
            parts.append((name, value))
        else:
            return None
    return tuple(parts)
