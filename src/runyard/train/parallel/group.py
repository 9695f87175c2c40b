"""A group of a run's processes, and their collectives. In a group of one, all of them are free."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from runyard.base.pulse import pulse
from runyard.train.parallel import codec

T = TypeVar("T")

_LENGTH_BYTES = 8
_SHORT_MESSAGE = 256  # bytes that go with the length, so that most messages take one round
_BUCKET = 2**22  # elements of small tensors that are sent as one


class RankGroup:
    """Every member must make the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.size: int = group.size() if group else 1
        self.index: int = group.rank() if group else 0

    @classmethod
    def everyone(cls) -> "RankGroup":
        return cls(dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)

    def split(self, groups: Iterable[Sequence[int]]) -> "RankGroup":
        """The one of these groups of the world's ranks that this process is in."""
        own = RankGroup()
        for members in groups:
            if len(members) > 1:
                group = dist.new_group(list(members), timeout=GROUP_TIMEOUT)
                own = RankGroup(group) if self.index in members else own
        return own

    def leave(self) -> None:
        """Call on the world before exiting, which a group's live threads can otherwise turn into an abort."""
        if self.group is not None:
            dist.destroy_process_group(self.group)

    # Plain values

    def gather(self, value: T) -> list[T]:
        """Every member's value, for every member."""
        return self.start_gather(value)()

    def start_gather(self, value: T) -> Callable[[], list[T]]:
        """Returns the function that waits for `gather`'s result. Call it before this group's next call."""
        if self.size == 1:
            return lambda: [value]
        message = codec.encode(value)
        wait = self._start_bytes(len(message).to_bytes(_LENGTH_BYTES) + message, _SHORT_MESSAGE)

        def finish() -> list[T]:
            starts = wait()
            lengths = [int.from_bytes(start[:_LENGTH_BYTES]) for start in starts]
            received = [start[_LENGTH_BYTES:] for start in starts]
            if max(lengths) > len(received[0]):
                received = self._start_bytes(message, max(lengths))()
            return [codec.decode(data[:length]) for data, length in zip(received, lengths, strict=True)]

        return finish

    def from_first(self, find: Callable[[], T]) -> T:
        """What the first member finds. The others wait for it."""
        return self.gather(None if self.index else find())[0]  # type: ignore[return-value]

    def any_of(self, flags: Sequence[bool]) -> list[bool]:
        """Which of them any member has set."""
        return list(map(bool, self.greatest(flags=flags)["flags"]))

    def greatest(self, **rows: Sequence[int]) -> dict[str, list[int]]:
        """At each place of each row, the greatest of the members' 32-bit numbers. It takes one round."""
        if self.size == 1:
            return {name: list(row) for name, row in rows.items()}
        found = torch.tensor([number for row in rows.values() for number in row], dtype=torch.int32)
        dist.all_reduce(found, dist.ReduceOp.MAX, self.group)
        parts = found.split([len(row) for row in rows.values()])
        return {name: part.tolist() for name, part in zip(rows, parts, strict=True)}

    def _start_bytes(self, data: bytes, size: int) -> Callable[[], list[bytes]]:
        own = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
        everyones = list(own.new_empty(self.size, size))
        work: Any = dist.all_gather(everyones, own, self.group, async_op=True)

        def finish() -> list[bytes]:
            work.wait()
            return [tensor.numpy().tobytes() for tensor in everyones]

        return finish

    # Tensors that every member holds in one shape

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        """`all_reduce` of one contiguous tensor. Returns the function that waits for it."""
        if self.size == 1:
            return lambda: None
        work: Any = dist.all_reduce(tensor, group=self.group, async_op=True)
        return lambda: work.wait()  # the watchdog knows a waiting rank by these words

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        """Each becomes the sum over the members, with the same bits in all."""
        self._in_buckets(tensors, lambda flat: dist.all_reduce(flat, group=self.group))

    def broadcast(self, source: int, tensors: Iterable[Tensor]) -> None:
        self._in_buckets(tensors, lambda flat: dist.broadcast(flat, group=self.group, group_src=source))

    @torch.no_grad()
    def _in_buckets(self, tensors: Iterable[Tensor], exchange: Callable[[Tensor], Any]) -> None:
        if self.size == 1:
            return
        for bucket in _buckets(tensors):
            if len(bucket) == 1 and bucket[0].is_contiguous():
                exchange(bucket[0])
                continue
            exchange(flat := torch.cat([tensor.flatten() for tensor in bucket]))
            parts = flat.split([tensor.numel() for tensor in bucket])
            torch._foreach_copy_(bucket, [part.view_as(own) for part, own in zip(parts, bucket, strict=True)])

    # Tensors whose rows are divided among the members, as FSDP divides them

    def own_rows(self, whole: Tensor) -> Tensor:
        most = self._most_rows(len(whole))
        return whole[self.index * most : (self.index + 1) * most]

    def gather_rows(self, own: Tensor, rows: int, at: int | None = None) -> Tensor | None:
        """The whole tensor, for every member or only for the one `at`."""
        own = _padded(own, most := self._most_rows(rows))
        whole = own.new_empty(self.size, most, *own.shape[1:]) if at in (None, self.index) else None
        parts = None if whole is None else list(whole)
        if at is None:
            dist.all_gather(parts, own, self.group)
        else:
            dist.gather(own, parts, group=self.group, group_dst=at)
        return None if whole is None else whole.flatten(0, 1)[:rows]

    def scatter_rows(self, whole: Tensor, at: int) -> Tensor:
        """This member's rows of the tensor that the one `at` holds. The others' gives only the shape."""
        own = whole.new_empty(most := self._most_rows(len(whole)), *whole.shape[1:])
        parts = list(_padded(whole, self.size * most).split(most)) if at == self.index else None
        dist.scatter(own, parts, group=self.group, group_src=at)
        return own[: len(self.own_rows(whole))]

    def _most_rows(self, rows: int) -> int:
        return -(-rows // self.size)


def _padded(tensor: Tensor, rows: int) -> Tensor:
    if len(tensor) == rows:
        return tensor.contiguous()
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in sorted(tensors, key=lambda tensor: str(tensor.dtype)):
        if bucket and (size + tensor.numel() > _BUCKET or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket


# The watchdog judges hangs. PyTorch's own limits would end a long save, and blame a rank that only waits.
GROUP_TIMEOUT = timedelta(days=1)


def join_group(device: str) -> None:
    """Make the default process group, unless this is the only rank."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        return
    pulse("start")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo", timeout=GROUP_TIMEOUT)
    pulse("start")
