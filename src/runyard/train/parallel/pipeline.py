"""Pipeline stages: cutting a model, and the one-forward-one-backward schedule (Narayanan et al., 2021).

torch.distributed.pipelining is not used: it exchanges pickles, and keeps the shapes of its first batch.

A weight that is tied across stages gets the sum of their gradients. Without `train.micro_batch_size`, a
replica's share is cut into about four passes for each stage.
"""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runyard.base.errors import UserError
from runyard.train.config import stage_mismatch
from runyard.train.parallel.layout import Layout

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_HEADER = 10  # numbers that announce a tensor: its type, its number of dimensions and their sizes


class Stage(nn.Module):
    """Some of a model's `embed`, `blocks` and `head`, under the names that they have in the model."""

    def __init__(self, model: Any, layers: Sequence[int], index: int) -> None:
        super().__init__()
        if missing := [name for name in ("embed", "blocks", "head") if not hasattr(model, name)]:
            raise UserError(f"parallel.stages cannot cut this model, which has no `{missing[0]}`.")
        if mismatch := stage_mismatch(layers, len(model.blocks)):
            raise UserError(mismatch)
        self._own = range(sum(layers[:index]), sum(layers[: index + 1]))
        self.embed = model.embed if index == 0 else None
        self.blocks = nn.ModuleList(
            block if at in self._own else nn.Identity() for at, block in enumerate(model.blocks)
        )
        self.head = model.head if index == len(layers) - 1 else None

    def forward(self, x: Tensor | None, inputs: Mapping[str, Any]) -> Any:
        """Each part gets those of the batch's inputs that its `forward` names."""
        if self.embed is not None:
            x = self.embed(**_named_by(self.embed, inputs))
        for at in self._own:
            x = self.blocks[at](x, **_named_by(self.blocks[at], inputs, after=1))
        return x if self.head is None else self.head(x, **_named_by(self.head, inputs, after=1))


def _named_by(module: nn.Module, inputs: Mapping[str, Any], after: int = 0) -> dict[str, Any]:
    return {name: inputs[name] for name in _arguments(type(module).forward)[after:] if name in inputs}


@functools.cache
def _arguments(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


class Pipeline:
    """Runs this stage's share of a step. Passes may differ in shape, and be fewer than the stages.

    NCCL needs both ends of a link to make the same calls in the same order. So an output and a gradient that
    cross each other are one batch on both sides, as in Megatron-LM.
    """

    def __init__(self, layout: Layout, device: str) -> None:
        self._device, self._stage, self._group = device, layout.stages.index, layout.stages.group
        self._later_stages = layout.stages.size - 1 - self._stage
        # A batch may leave ranks out only once the communicator exists.
        layout.stages.all_reduce([torch.zeros(1, device=device)])

    def run(
        self,
        passes: int,
        forward: Callable[[int, Tensor | None], Tensor],
        before_backward: Callable[[int, Tensor], None],
    ) -> None:
        """`forward` gets what the stage before made of a pass. The last stage's returns the loss."""
        lead = min(passes, self._later_stages)
        under_way: deque[tuple[Tensor | None, Tensor]] = deque()
        returning: Tensor | None = None
        for turn in range(passes + lead):
            x = self._with_earlier(returning, wants_input=turn < passes)
            leaving = returning = None
            if turn < passes:
                leaving = forward(turn, x)
                under_way.append((x, leaving))
            gradient = self._with_later(leaving, under_way[0][1] if turn >= lead else None)
            if turn >= lead:
                x, output = under_way.popleft()
                before_backward(turn - lead, output)
                if output.requires_grad:  # not in a first stage whose weights are all frozen
                    output.backward(gradient)
                if x is not None:
                    returning = torch.zeros_like(x) if x.grad is None else x.grad
        self._with_earlier(returning, wants_input=False)

    def _with_earlier(self, gradient: Tensor | None, *, wants_input: bool) -> Tensor | None:
        """Return a gradient to the stage before, and take the next input from it."""
        if self._stage == 0:
            return None
        x = None
        if wants_input:
            header = torch.empty(_HEADER, dtype=torch.int64)
            dist.recv(header, group=self._group, group_src=self._stage - 1)
            kind, dimensions, *sizes = header.tolist()
            x = torch.empty(sizes[:dimensions], dtype=_DTYPES[kind], device=self._device)
        self._exchange(self._stage - 1, gradient, x)
        return None if x is None else x.requires_grad_()

    def _with_later(self, output: Tensor | None, awaited: Tensor | None) -> Tensor | None:
        """Hand an output to the next stage, and take from it the gradient of the `awaited` one."""
        if self._later_stages == 0:
            return None
        if output is not None:
            numbers = [_DTYPES.index(output.dtype), output.ndim, *output.shape]
            header = torch.tensor(numbers + [0] * (_HEADER - len(numbers)))  # on the CPU, so through Gloo
            dist.send(header, group=self._group, group_dst=self._stage + 1)
        gradient = None if awaited is None else awaited.new_empty(awaited.shape)
        self._exchange(self._stage + 1, output, gradient)
        return gradient

    def _exchange(self, peer: int, sent: Tensor | None, received: Tensor | None) -> None:
        calls = []
        if sent is not None:
            calls.append(
                dist.P2POp(dist.isend, sent.detach().contiguous(), group=self._group, group_peer=peer)
            )
        if received is not None:
            calls.append(dist.P2POp(dist.irecv, received, group=self._group, group_peer=peer))
        for work in dist.batch_isend_irecv(calls) if calls else ():
            work.wait()
