"""The sum of the replicas' gradients, started bucket by bucket while a step's last backward pass runs.

With three replicas or more, a sum's last bit depends on its place in a bucket. So the buckets follow from the
model alone, and only the order in which they leave is learned from the step before.

DDP cannot serve. It cuts its buckets anew after an attempt's first step, so a resumed run would round
differently. It sums the gradients of a module's own parameters, but ours may be 16-bit copies whose
gradients add up in float32 elsewhere. And it needs a backward pass on every rank.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from runyard.train.parallel.group import RankGroup
from runyard.train.weights.masters import Weights

# Small buckets leave sooner, and large ones lose less to each call's latency.
_PARTS, _LEAST_BYTES, _MOST_BYTES = 32, 2**19, 2**25
_ALIGNMENT = 4  # elements; a GPU's fused optimizers are slower on tensors that start elsewhere


class _Bucket:
    """It has memory only from its first gradient until the update has used them all."""

    def __init__(self, like: Mapping[str, Tensor], device: str) -> None:
        self.names, self._like, self._device = list(like), like, device
        self._starts, self._size = {}, 0
        for name, tensor in like.items():
            self._starts[name] = self._size + -self._size % _ALIGNMENT
            self._size = self._starts[name] + tensor.numel()
        self.reset()

    def reset(self) -> None:
        self.awaited = set(self.names)
        self.wait: Callable[[], object] | None = None  # once it is sent
        self._flat: Tensor | None = None
        self._empty = set(self.names)

    def put(self, name: str, gradient: Tensor) -> None:
        self.part(name).copy_(gradient)
        self._empty.remove(name)

    def send(self, replicas: RankGroup) -> None:
        """Zeros stand for the gradients that this rank lacks."""
        for name in self._empty:
            self.part(name).zero_()
        self.wait = replicas.start_sum(self._memory())

    def part(self, name: str) -> Tensor:
        like = self._like[name]
        return self._memory().as_strided(like.shape, like.stride(), self._starts[name])

    def _memory(self) -> Tensor:
        if self._flat is None:
            has_gaps = self._size > sum(tensor.numel() for tensor in self._like.values())
            make = torch.zeros if has_gaps else torch.empty
            self._flat = make(self._size, dtype=self._like[self.names[0]].dtype, device=self._device)
        return self._flat


class Buckets:
    """For each update: `begin`, `watch` if this rank has a backward pass, `flush` and `finish`."""

    def __init__(
        self, weights: Weights, names: Sequence[str], replicas: RankGroup, *, overlaps: bool
    ) -> None:
        """Without `overlaps`, nothing is sent before `finish`."""
        self._trained, self._replicas, self._overlaps = weights.trained, replicas, overlaps
        like = {  # a fused optimizer wants a gradient laid out as its weight is
            name: torch.empty_like(weights.value(name), dtype=weights.trained[name].dtype, device="meta")
            for name in reversed(names)
        }
        self._buckets = [_Bucket(part, weights.device) for part in _cut(like)]
        self._bucket_of = {name: bucket for bucket in self._buckets for name in bucket.names}
        self._parameters = {name: weights.parameters[name] for name in like}
        self._orders: dict[str, list[_Bucket]] = {}  # by objective, and the same on every replica
        self._objective, self._is_watching = "", False
        self._queue: deque[_Bucket] = deque()
        self._arrivals: dict[str, int] = {}
        for name, parameter in self._parameters.items():
            # After the hook of `Weights` that adds a 16-bit gradient to its master's.
            parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, name))

    def begin(self, objective: str) -> None:
        self._objective, self._arrivals = objective, {}
        self._queue = deque(self._orders.get(objective, self._buckets) if self._overlaps else ())

    def watch(self, output: Tensor) -> None:
        """Call just before the last backward pass, which starts from `output`."""
        if not self._overlaps:
            return
        self._is_watching = True
        if (reached := _leaves(output)) is not None:
            for name, parameter in self._parameters.items():
                if parameter not in reached:
                    self._take(name)
        self._send_ready()

    def flush(self) -> tuple[dict[str, int], set[str]]:
        """Call after the passes. Returns each gradient's turn, from 1, and those that grew after it."""
        self._is_watching = False
        for name in self._parameters:
            self._take(name)
        self._send_ready()
        return self._arrivals, {name for name in self._parameters if self._trained[name].grad is not None}

    def finish(self, arrivals: Mapping[str, int], late: Set[str]) -> None:
        """Given what `flush` found on any replica, leaves each weight that had a gradient with their sum."""

        def last_turn(bucket: _Bucket) -> int:
            return max(arrivals.get(name, 0) for name in bucket.names)

        self._orders[self._objective] = order = sorted(filter(last_turn, self._buckets), key=last_turn)
        self._queue.extend(bucket for bucket in order if bucket.wait is None)
        self._send_ready()
        rests = {name: self._rest(name) for name in self._parameters if name in late}
        self._replicas.all_reduce(rests.values())
        for bucket in self._buckets:
            if bucket.wait is not None:
                bucket.wait()
            for name in filter(arrivals.get, bucket.names):
                part = bucket.part(name)
                self._trained[name].grad = part.add_(rests[name]) if name in rests else part
            bucket.reset()

    def _on_gradient(self, name: str, _parameter: Tensor) -> None:
        if self._is_watching:
            self._take(name)
            self._send_ready()

    @torch.no_grad()
    def _take(self, name: str) -> None:
        """Only once. A backward pass nested in the last may add more, which is then summed on its own."""
        bucket, weight = self._bucket_of[name], self._trained[name]
        if weight.grad is not None:
            self._arrivals.setdefault(name, len(self._arrivals) + 1)
            if name in bucket.awaited:
                # Even one that fills a bucket is copied: it may share memory with a gradient still in use.
                bucket.put(name, weight.grad.to_dense())
                weight.grad = None
        bucket.awaited.discard(name)

    def _send_ready(self) -> None:
        while self._queue and not self._queue[0].awaited:
            self._queue.popleft().send(self._replicas)

    def _rest(self, name: str) -> Tensor:
        weight = self._trained[name]
        return weight.new_zeros(weight.shape) if weight.grad is None else weight.grad.to_dense()


def _cut(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    total = sum(tensor.nbytes for tensor in tensors.values())
    limit = min(max(total // _PARTS, _LEAST_BYTES), _MOST_BYTES)
    part: dict[str, Tensor] = {}
    size, dtype = 0, None
    for name, tensor in tensors.items():
        if part and (size >= limit or tensor.dtype != dtype):
            yield part
            part, size = {}, 0
        part[name] = tensor
        size, dtype = size + tensor.nbytes, tensor.dtype
    if part:
        yield part


def _leaves(output: Tensor) -> set[Tensor] | None:
    """The tensors that a backward pass from `output` gives a gradient. None if its graph hides some."""
    leaves = set()
    unvisited: list[Any] = [output.grad_fn] if output.grad_fn else []
    seen = set(unvisited)
    while unvisited:
        node = unvisited.pop()
        if type(node).__name__ == "CheckpointFunctionBackward":  # `checkpoint(use_reentrant=True)`
            return None
        if hasattr(node, "variable"):
            leaves.add(node.variable)
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                unvisited.append(following)
    return leaves
