"""Pipeline stages: cutting a model, and the one-forward-one-backward schedule (Narayanan et al., 2021).

torch.distributed.pipelining is not used: it exchanges pickles, and keeps the shapes of its first batch.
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
from runyard.train.parallel.group import RankGroup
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
    """Runs this stage's share of a step. Passes may differ in shape, and be fewer than the stages."""

    def __init__(self, layout: Layout, device: str) -> None:
        self._device, self._stage = device, layout.stages.index
        self._later_stages = layout.stages.size - 1 - self._stage
        # A group for each direction: on one, NCCL's two sends would each wait for the other's end.
        self._onward, self._back = (layout.among_stages(range(layout.stages.size)) for _ in range(2))

    def run(
        self,
        passes: int,
        forward: Callable[[int, Tensor | None], Tensor],
        before_backward: Callable[[int], None],
    ) -> None:
        """`forward` gets what the stage before made of a pass. The last stage's returns the loss."""
        lead = min(passes, self._later_stages)
        under_way: deque[tuple[Tensor | None, Tensor, list[_Sending]]] = deque()
        returning: _Sending | None = None
        for turn in range(passes + lead):
            if turn < passes:
                x = self._receive_input() if self._stage else None
                output = forward(turn, x)
                under_way.append((x, output, self._send_output(output) if self._later_stages else []))
            if turn >= lead:
                x, output, sendings = under_way.popleft()
                gradient = self._receive_gradient(output) if self._later_stages else None
                for sending in sendings:
                    sending.finish()
                before_backward(turn - lead)
                if output.requires_grad:  # not in a first stage whose weights are all frozen
                    output.backward(gradient)
                if x is not None:
                    if returning is not None:
                        returning.finish()
                    found = torch.zeros_like(x) if x.grad is None else x.grad
                    returning = _Sending(found, self._back, self._stage - 1)
        if returning is not None:
            returning.finish()

    def _send_output(self, output: Tensor) -> list["_Sending"]:
        numbers = [_DTYPES.index(output.dtype), output.ndim, *output.shape]
        header = torch.tensor(numbers + [0] * (_HEADER - len(numbers)))
        return [_Sending(tensor, self._onward, self._stage + 1) for tensor in (header, output)]

    def _receive_input(self) -> Tensor:
        header = _receive(torch.empty(_HEADER, dtype=torch.int64), self._onward, self._stage - 1)
        kind, dimensions, *sizes = header.tolist()
        x = torch.empty(sizes[:dimensions], dtype=_DTYPES[kind], device=self._device)
        return _receive(x, self._onward, self._stage - 1).requires_grad_()

    def _receive_gradient(self, output: Tensor) -> Tensor:
        return _receive(output.new_empty(output.shape), self._back, self._stage + 1)


class _Sending:
    """Keeps its tensor alive until it has gone."""

    def __init__(self, tensor: Tensor, ranks: RankGroup, to: int) -> None:
        self._tensor = tensor.detach().contiguous()
        self._work: Any = dist.isend(self._tensor, group=ranks.group, group_dst=to)

    def finish(self) -> None:
        self._work.wait()


def _receive(tensor: Tensor, ranks: RankGroup, source: int) -> Tensor:
    dist.recv(tensor, group=ranks.group, group_src=source)
    return tensor
