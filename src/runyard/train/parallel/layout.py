"""How a run's processes divide its work: a grid of pipeline stages by replicas."""

from collections.abc import Sequence

from runyard.base.errors import RunyardError
from runyard.train.config import ParallelConfig
from runyard.train.parallel.group import RankGroup


class Layout:
    """Ranks count through the replicas of the first stage, then those of the second, and so on.

    Replicas exchange far more than stages do, and this keeps them on one node where they fit.
    """

    def __init__(self, config: ParallelConfig | None = None, world: RankGroup | None = None) -> None:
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

    def among_stages(self, stages: Sequence[int]) -> RankGroup:
        """A new group of these stages of this replica. Every rank must ask for it."""
        return self.world.split(
            [stage * self._replicas + replica for stage in stages] for replica in range(self._replicas)
        )
