"""How a run's processes divide its work: a grid of pipeline stages by replicas."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from runyard.base.errors import RunyardError
from runyard.train.batches import Draw
from runyard.train.config import ParallelConfig
from runyard.train.parallel.group import RankGroup


class Layout:
    """Ranks count through the replicas of the first stage, then those of the second, and so on.

    Replicas exchange far more than stages do, and this keeps them on one node where they fit.
    """

    def __init__(
        self, config: ParallelConfig | None = None, world: RankGroup | None = None, devices: int = 1
    ) -> None:
        """`devices` share each call of the model, as XLA's do."""
        self.devices = devices
        config = config or ParallelConfig()
        self.world = world = world or RankGroup()
        stages = len(config.stages or [0])
        self._replicas = replicas = config.data or max(1, world.size // stages)
        if replicas * stages != world.size:
            raise RunyardError(
                f"the layout ({config.describe()}) takes {replicas * stages} processes, not {world.size}."
            )
        self.config = config.model_copy(update={"data": replicas})
        by_stage = (range(at * replicas, (at + 1) * replicas) for at in range(stages))
        self.replicas = world if stages == 1 else world.split(by_stage)
        self.stages = self.among_stages(range(stages))
        self.is_sharded = config.shard and replicas > 1
        self.is_pipelined = stages > 1
        self.is_divided = self.is_sharded or self.is_pipelined  # no rank holds the whole model
        self.is_leader = world.index == 0  # which alone writes the run's records

    def passes(
        self, draw: Draw, size: int, cut: Callable[[Draw, int], Iterable[Draw]] = Draw.parts
    ) -> list[Draw]:
        """A rank's samples, in calls of the model that give no device more than `size`."""
        parts = list(cut(draw, size * self.devices))
        if self.devices == 1:
            return parts
        return [piece for part in parts for piece in part.split(list(self._divisible(len(part), size)))]

    def _divisible(self, samples: int, size: int) -> Iterator[int]:
        """Devices take equal shares, so a call is divided among only as many as divide its samples."""
        while samples:
            largest = next(n for n in range(samples, 0, -1) if n // math.gcd(n, self.devices) <= size)
            yield largest
            samples -= largest

    def among_stages(self, stages: Sequence[int]) -> RankGroup:
        """A new group of these stages of this replica. Every rank must ask for it."""
        return self.world.split(
            [stage * self._replicas + replica for stage in stages] for replica in range(self._replicas)
        )
