"""python -m bench.parallel [replicas] [shards]: the speed of two replicas, and the memory of two shards."""

import json
import os
import resource
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
import torch
import torch.distributed as dist

from bench.pairs import alternate, run_runyard, show
from runyard.recipes.gpt2.recipe import GPT2Recipe
from runyard.train.device.hardware import choose_hardware
from runyard.train.engine.trainer import Trainer
from runyard.train.parallel.group import RankGroup
from runyard.train.parallel.layout import Layout
from runyard.train.setup import open_recipe

_ROWS = ("replicas", "shards")
_WARM_UP, _TIMED = 1, 4  # steps
_SMALL = "model.layers=4 model.width=256 model.heads=4 model.context=256 model.vocab_size=256"
_BATCH = "train.batch_size=32 train.micro_batch_size=8"


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(_ROWS))
@click.option("--pairs", type=click.IntRange(1), default=3, show_default=True, help="Alternating pairs.")
def main(rows: tuple[str, ...], pairs: int) -> None:
    """Measure on an otherwise idle machine with two cores and 6 GB of memory free."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(RUNYARD_CACHE=scratch, GLOO_SOCKET_IFNAME="lo")
        tokens = str(Path(scratch, "tokens.npz"))
        np.savez(tokens, np.random.default_rng(0).integers(256, size=200_000, dtype=np.uint16))
        if "replicas" in (rows or _ROWS):
            _report_replicas(tokens, pairs)
        if "shards" in (rows or _ROWS):
            _report_shards(tokens, scratch)


def _report_replicas(tokens: str, pairs: int) -> None:
    def speed(replicas: int) -> float:
        settings = (
            f"{_SMALL} {_BATCH} train.steps={_WARM_UP + _TIMED} train.log_every=1 data.valid_fraction=0"
        )
        layout = f"train.device=cpu parallel.data={replicas} resources.cpus={replicas}"
        rows = run_runyard(
            "--recipe", "gpt2", f"data.train={tokens}", *settings.split(), *layout.split()
        ).rows
        return statistics.harmonic_mean(row["tokens_per_s"] for row in rows[_WARM_UP:])

    print("GPT with 4 layers of width 256, 32 x 256 tokens a step, AdamW, one thread a replica", flush=True)
    speeds = alternate(lambda: speed(2), lambda: speed(1), pairs)
    show("one process, tokens/s", (one for _, one in speeds), 0)
    show("two replicas, tokens/s", (two for two, _ in speeds), 0)
    show("two / one", (two / one for two, one in speeds))
    with ThreadPoolExecutor() as pool:
        apart = sum(pool.map(speed, (1, 1)))
    ceiling = apart / statistics.median(one for _, one in speeds)
    show("two separate runs at once / one", [ceiling], note="what the cores allow")


def _report_shards(tokens: str, scratch: str) -> None:
    print("GPT-2 117M on two ranks, 128 tokens each, AdamW: the fuller rank after two steps", flush=True)
    found = {}
    for shard in (False, True):
        (folder := Path(scratch, f"shard-{shard}")).mkdir()
        torch.multiprocessing.spawn(_rank, (tokens, folder, shard), nprocs=2)  # type: ignore[attr-defined]
        found[shard] = np.max([json.loads(file.read_text()) for file in folder.glob("*.json")], 0)
    for at, what in enumerate(("weights and optimizer", "peak resident")):
        show(f"{what}, replica, GB", [found[False][at] / 1e9])
        show(f"{what}, shard, GB", [found[True][at] / 1e9])
        show(f"{what}, shard / replica", [found[True][at] / found[False][at]])


def _rank(rank: int, tokens: str, folder: Path, shard: bool) -> None:
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    settings = {
        "data": {"train": tokens},
        "model": {"context": 128},
        "train": {"batch_size": 2, "device": "cpu"},
        "parallel": {"shard": shard},
    }
    recipe = open_recipe(GPT2Recipe, settings, None)
    recipe.prepare()
    hardware = choose_hardware(recipe.config.train, 1, {})
    hardware.activate(saves_memory=True)  # on both sides, as the trainer does for shards
    trainer = Trainer(recipe, hardware, Layout(recipe.config.parallel, RankGroup.everyone()))
    for step in range(2):
        trainer.step(step, 1e-4)
    tensors = [*trainer.weights.stored().values(), *(() if shard else trainer.model.parameters())]
    tensors += [moment for state in trainer.optimizer.state.values() for moment in state.values()]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (folder / f"{rank}.json").write_text(json.dumps([sum(storages.values()), peak]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
