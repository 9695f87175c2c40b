"""Real processes that are the ranks of one run after another, since importing torch takes seconds."""

import hashlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from train.training import InProcess

from runyard.recipes import recipe_class
from runyard.store.run import Attempt
from runyard.train.config import ParallelConfig
from runyard.train.engine.attempt import TrainingAttempt
from runyard.train.parallel.group import RankGroup
from runyard.train.parallel.layout import Layout
from runyard.train.parallel.pipeline import Pipeline


class RankPool:
    def __init__(self):
        self._processes = []

    def call(self, ranks, meeting, function, *arguments):
        """What `module:function` returns on each of these many ranks, which meet through a new file."""
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
        while len(self._processes) < ranks:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command = [sys.executable, "-m", "train.rank_pool"]
            self._processes.append(subprocess.Popen(command, env=env, **pipes))
        place = [os.getcwd(), os.environ["RUNYARD_CACHE"]]
        try:
            for rank, process in enumerate(self._processes[:ranks]):
                request = [rank, ranks, str(meeting), *place, function, arguments]
                print(json.dumps(request), file=process.stdin, flush=True)
            replies = [json.loads(process.stdout.readline()) for process in self._processes[:ranks]]
            errors = [reply["error"] for reply in replies if "error" in reply]
            assert not errors, "\n".join(errors)
        except BaseException:
            self.close()
            raise
        return [reply["result"] for reply in replies]

    def close(self):
        while self._processes:
            with self._processes.pop() as process:
                process.kill()


class OnRanks(InProcess):
    """A run whose attempts take as many ranks as its `parallel` settings say."""

    def __init__(self, pool, *arguments):
        super().__init__(*arguments)
        self.pool = pool

    def train(self, changes=None, stop_at=None):
        attempt = self.next_attempt(changes)
        parallel = attempt.request().job.config["parallel"]
        ranks = (parallel["data"] or 1) * len(parallel["stages"] or [0])
        recipe = f"{self.recipe.__module__}:{self.recipe.__name__}"
        self.reports = self.pool.call(
            ranks, attempt.path / "meeting", "train.rank_pool:train", attempt.folder, recipe, stop_at
        )
        return self


def train(folder, recipe, stop_at):
    """Only the last rank is told to stop. Returns what this rank then holds."""
    training = TrainingAttempt(Attempt.at(folder), recipe_class(recipe))
    is_told = stop_at is not None and dist.get_rank() == dist.get_world_size() - 1
    training.run(lambda: is_told and training.progress.step >= stop_at)
    trainer = training.trainer
    weights = trainer.weights.stored()
    moments = [value for state in trainer.optimizer.state.values() for value in state.values()]
    tensors = [*weights.values(), *filter(torch.is_tensor, moments)]
    return {
        "step": training.progress.step,
        "bytes": sum(tensor.untyped_storage().nbytes() for tensor in tensors),
        "digests": {
            name: hashlib.sha256(weight.detach().double().numpy().tobytes()).hexdigest()
            for name, weight in weights.items()
        },
    }


def summed_elements(folder, recipe):
    """How many numbers this rank gives to sums over ranks in one step."""

    class Counting(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "c10d" and "reduce" in function.name():
                self.elements += max(leaf.numel() for leaf in tree_leaves(args) if torch.is_tensor(leaf))
            return function(*args, **(kwargs or {}))

    trainer = TrainingAttempt(Attempt.at(folder), recipe_class(recipe)).trainer
    with Counting() as counting:
        trainer.step(0, 0.01)
    return counting.elements


def pipeline_calls(counts):
    """For each count of passes, this stage's batches of sends and receives, with their peers and sizes."""
    layout = Layout(ParallelConfig(stages=[1] * dist.get_world_size()), RankGroup.everyone())
    pipeline, real, steps = Pipeline(layout, "cpu"), dist.batch_isend_irecv, []

    def recorded(calls):
        steps[-1].append([[call.op.__name__, call.peer, call.tensor.numel()] for call in calls])
        assert {call.group for call in calls} == {layout.stages.group}
        return real(calls)

    def forward(index, x):
        output = 2 * (torch.ones(index + 1, requires_grad=True) if x is None else x)
        return output.sum() if dist.get_rank() == dist.get_world_size() - 1 else output

    with mock.patch.object(dist, "batch_isend_irecv", recorded):
        for passes in counts:
            steps.append([])
            pipeline.run(passes, forward, lambda index, output: None)
    return steps


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # some releases of Gloo print there
    for line in sys.stdin:
        rank, ranks, meeting, folder, os.environ["RUNYARD_CACHE"], name, arguments = json.loads(line)
        os.chdir(folder)
        dist.init_process_group("gloo", store=dist.FileStore(meeting, ranks), rank=rank, world_size=ranks)
        module, function = name.split(":")
        try:
            result = getattr(__import__(module, fromlist=[function]), function)(*arguments)
        except Exception:
            print(json.dumps({"error": traceback.format_exc()}), file=replies, flush=True)
            os._exit(1)  # which ends the others' waiting
        dist.barrier()
        dist.destroy_process_group()
        print(json.dumps({"result": result}), file=replies, flush=True)


if __name__ == "__main__":
    for name in ("_object_to_tensor", "_tensor_to_object"):  # every collective of pickles goes through these
        delattr(dist.distributed_c10d, name)
    _serve()
