"""What the ranks tell each other for an update: their gradients, their losses, and one round of news."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from runyard.base.errors import UserError
from runyard.train.parallel.buckets import Buckets
from runyard.train.parallel.placement import Placement
from runyard.train.weights.masters import Weights

if TYPE_CHECKING:
    from runyard.train.parallel.fsdp import Shards

Sums = Mapping[str, Tensor]

_DIGESTS = 2**31


class Exchange:
    """For each update: `begin`, `before_backward` for each of this rank's passes, and `finish`."""

    def __init__(self, weights: Weights, placement: Placement, shards: "Shards | None") -> None:
        self._weights, self._placement, self._shards = weights, placement, shards
        self._layout = layout = placement.layout
        ties = sorted({stages for stages in placement.stages_of.values() if len(stages) > 1})
        self._ties = {stages: layout.among_stages(stages) for stages in ties}
        self._places = [(name, at) for name in placement.weight_names for at in placement.stages_of[name]]
        whole = [
            name for name in weights.trained if layout.replicas.size > 1 and not placement.is_split(name)
        ]
        self._unbucketed = sorted(weights.trained.keys() - whole)
        # FSDP overlaps its own exchange. Among its calls, a bucket's place would differ from rank to rank.
        self._buckets = Buckets(weights, whole, layout.replicas, overlaps=bool(whole) and shards is None)
        self._sum_names: dict[str, list[str]] = {}  # all that the model has returned for each objective
        self._objective: str | None = None
        self.flags: list[bool] | None = None  # of the last `finish`, those that any rank raised

    def begin(self, objective: str) -> None:
        """Passes outside `begin` and `finish` are trials, whose gradients no bucket takes."""
        self._objective = objective
        self._buckets.begin(objective)
        if self._shards is not None:
            self._shards.forget_passes()

    def before_backward(self, output: Tensor, *, is_last: bool) -> None:
        if self._shards is not None:
            self._shards.before_backward(is_last=is_last)
        if is_last and self._objective is not None:
            self._buckets.watch(output)

    def finish(self, sums: Sums, flags: Callable[[], Sequence[bool]]) -> Callable[[], Sums]:
        """Give each rank the whole batch's gradients. Returns the function that waits for its `sums`."""
        layout, objective, self._objective = self._layout, self._objective, None
        assert objective is not None
        if layout.world.size == 1:
            return lambda: sums
        arrivals, late = self._buckets.flush()
        arrivals |= dict.fromkeys(self._reached_outside_buckets(), 1)
        known, here = self._sum_names.setdefault(objective, []), layout.stages.index
        # It passes between CPUs, so it stalls no GPU, and the last buckets travel meanwhile.
        news = layout.world.greatest(
            arrivals=[arrivals.get(name, 0) if at == here else 0 for name, at in self._places],
            late=[name in late and at == here for name, at in self._places],
            sums=[name in sums for name in known],
            has_new_sums=[any(name not in known for name in sums)],
            calls=self._calls(),
            flags=flags(),
        )
        self._check_calls(news["calls"])
        self.flags = list(map(bool, news["flags"]))
        self._buckets.finish(self._of_this_stage(news["arrivals"]), set(self._of_this_stage(news["late"])))
        self._join_stages(
            {name for (name, _), turn in zip(self._places, news["arrivals"], strict=True) if turn}
        )
        if (
            self._placement.buffer_names
        ):  # running statistics would drift apart, and a checkpoint holds one set
            own = self._weights.stored()
            layout.replicas.broadcast(0, (own[name] for name in self._placement.buffer_names if name in own))
        names = [name for name, is_given in zip(known, news["sums"], strict=True) if is_given]
        if any(news["has_new_sums"]):
            names = list(dict.fromkeys(name for own in layout.world.gather(list(sums)) for name in own))
            known += [name for name in names if name not in known]
        return self._start_adding(sums, names)

    def _reached_outside_buckets(self) -> list[str]:
        names = [name for name in self._unbucketed if self._weights.trained[name].grad is not None]
        if self._shards is None:
            return names
        reached = {self._placement.first_names[name] for name in self._shards.reached()}
        return [name for name in names if name in reached]

    def _of_this_stage(self, numbers: Sequence[int]) -> dict[str, int]:
        places = zip(self._places, numbers, strict=True)
        return {name: number for (name, at), number in places if number and at == self._layout.stages.index}

    def _calls(self) -> list[int]:
        """For each stage a digest and its negative, whose greatest values are the two extremes."""
        digest = 0 if self._shards is None else self._shards.calls() % _DIGESTS
        stages = self._layout.stages
        return [
            own if at == stages.index else -_DIGESTS for at in range(stages.size) for own in (digest, -digest)
        ]

    def _check_calls(self, extremes: Sequence[int]) -> None:
        """Ranks that gather different blocks of one shape get a blend of them, and no error."""
        if any(most != -least for most, least in zip(extremes[::2], extremes[1::2], strict=True)):
            raise UserError(
                "the replicas called different blocks in this step, which parallel.shard cannot follow. Call "
                "the same blocks for every sample of a batch, or use parallel.shard=false."
            )

    def _join_stages(self, used: set[str]) -> None:
        """A weight that no rank reached gets no gradient, since even zeros would move it."""
        gradients = {}
        for name, weight in self._weights.trained.items():
            if name not in used:
                weight.grad = None
            else:
                gradients[name] = (
                    weight.new_zeros(weight.shape) if weight.grad is None else weight.grad.to_dense()
                )
                weight.grad = gradients[name]
        stages_of = self._placement.stages_of
        for stages, ranks in self._ties.items():
            ranks.all_reduce(gradients[name] for name in sorted(gradients) if stages_of[name] == stages)

    def _start_adding(self, sums: Sums, names: list[str]) -> Callable[[], Sums]:
        zero = torch.zeros((), device=self._weights.device)
        ordered = sorted(names)  # a sum's last bit depends on its place, which earlier steps must not decide
        totals = torch.stack([sums.get(name, zero) for name in ordered])
        wait = self._layout.world.start_sum(totals)

        def finish() -> Sums:
            wait()
            return {name: totals[ordered.index(name)] for name in names}

        return finish
