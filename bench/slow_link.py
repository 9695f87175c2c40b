"""python -m bench.slow_link: two replicas across a slow link, runyard beside PyTorch's DDP.

Each replica has a network namespace, and a veth pair with `tc tbf` at both ends joins them. Both sides train
the same model on the same batches in the same two processes, with clipping and fused AdamW.
"""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bench.pairs import alternate, show
from runyard.base.allocator import variables_for_training
from runyard.recipes.gpt2.recipe import GPT2Recipe
from runyard.train.batches import named_sums
from runyard.train.device.hardware import choose_hardware
from runyard.train.engine.trainer import Trainer, initial_model
from runyard.train.parallel.group import RankGroup
from runyard.train.parallel.layout import Layout
from runyard.train.setup import open_recipe

_MODEL = {"layers": 4, "width": 256, "heads": 4, "context": 256, "vocab_size": 256, "dropout": 0.0}
_WINDOWS = 8  # in a step, over both replicas
_RATE, _CLIP, _BETAS = 1e-4, 1.0, (0.9, 0.95)
_WARM_UP = 3  # steps, whose losses must agree
_DDP_BUCKETS = (1, 4, 25)  # MB; the last is its default
_LINK = "link0"

Step = Callable[[int], float]


@click.command()
@click.option("--megabits", type=click.IntRange(1), multiple=True, default=(1000, 400), show_default=True)
@click.option("--pairs", type=click.IntRange(1), default=5, show_default=True, help="Alternating pairs.")
@click.option("--steps", type=click.IntRange(1), default=5, show_default=True, help="Timed at each turn.")
@click.option("--rank", type=int, hidden=True)
@click.option("--scratch", type=click.Path(path_type=Path), hidden=True)
def main(megabits: tuple[int, ...], pairs: int, steps: int, rank: int | None, scratch: Path) -> None:
    """Measure on an otherwise idle Linux machine with two cores, iproute2 and user namespaces."""
    again = [sys.executable, "-m", "bench.slow_link", *sys.argv[1:]]
    if rank is None:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(
                f"{folder}/tokens.npz", np.random.default_rng(0).integers(256, size=200_000, dtype=np.uint16)
            )
            env = {**os.environ, **variables_for_training(os.environ)}
            env.update(RUNYARD_CACHE=folder, GLOO_SOCKET_IFNAME=_LINK)
            first = ["unshare", "--map-root-user", "--net", *again, "--scratch", folder, "--rank", "0"]
            sys.exit(subprocess.run(first, env=env).returncode)
    with contextlib.ExitStack() as stack:
        if rank == 0:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            second = stack.enter_context(
                subprocess.Popen(["unshare", "--net", *again, "--rank", "1"], **pipes)
            )
            stack.callback(second.kill)
            assert second.stdin and second.stdout
            second.stdout.readline()
            _run(f"ip link add name {_LINK} type veth peer name {_LINK} netns {second.pid}")
            second.stdin.close()
        else:
            print("in its own namespace", flush=True)
            sys.stdin.read()  # until the link is made
            sys.stdout = sys.stderr = stack.enter_context(Path(os.devnull).open("w"))
            stack.callback(setattr, sys, "stderr", sys.__stderr__)
        _run(
            f"ip address add 10.0.0.{rank + 1}/24 dev {_LINK}", f"ip link set {_LINK} up", "ip link set lo up"
        )
        dist.init_process_group("gloo", f"file://{scratch}/meeting", rank=rank, world_size=2)
        _report(scratch, megabits, pairs, steps)
        dist.destroy_process_group()


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def _report(scratch: Path, megabits: tuple[int, ...], pairs: int, steps: int) -> None:
    settings = {
        "data": {"train": str(scratch / "tokens.npz")},
        "model": _MODEL,
        "train": {"batch_size": _WINDOWS, "device": "cpu", "precision": "fp32"},
        "optim": {"name": "adamw", "clip": _CLIP, "beta1": _BETAS[0], "beta2": _BETAS[1]},
    }
    recipe = open_recipe(GPT2Recipe, settings, None)
    recipe.prepare()
    (hardware := choose_hardware(recipe.config.train, 1, {})).activate()
    trainer = Trainer(recipe, hardware, Layout(recipe.config.parallel, RankGroup.everyone()))
    peers = {size: _ddp(recipe, size) for size in _DDP_BUCKETS}
    numbers = itertools.count(_WARM_UP)

    def ours(step: int) -> float:
        return float(trainer.step(step, _RATE)[0]["train/loss"])

    def speed(take: Step, count: int = steps) -> float:
        dist.barrier()
        started = time.perf_counter()
        for _ in range(count):
            take(next(numbers))
        dist.barrier()
        return count * _WINDOWS * _MODEL["context"] / (time.perf_counter() - started)

    losses = [[take(step) for step in range(_WARM_UP)] for take in (ours, *peers.values())]
    assert np.allclose(losses, losses[0], atol=1e-3), f"the sides do not train alike: {losses}"
    megabytes = sum(weight.nbytes for weight in trainer.model.parameters()) / 1e6
    print(
        f"GPT with 4 layers of width 256, {megabytes:.0f} MB of gradients, 4 x 256 tokens a replica",
        flush=True,
    )
    show("runyard with no limit on the link, tokens/s", (speed(ours) for _ in range(3)), 0)
    for limit in megabits:
        _run(f"tc qdisc replace dev {_LINK} root tbf rate {limit}mbit burst 128kb latency 100ms")
        tried = {size: speed(peer, 3) for size, peer in peers.items()}
        best = trainer.layout.world.from_first(functools.partial(max, tried, key=tried.__getitem__))
        print(f"{limit} Mbit/s each way; DDP is fastest with buckets of {best} MB", flush=True)
        speeds = alternate(functools.partial(speed, ours), functools.partial(speed, peers[best]), pairs)
        show("runyard, tokens/s", (own for own, _ in speeds), 0)
        show("DDP, tokens/s", (theirs for _, theirs in speeds), 0)
        show("runyard / DDP", (own / theirs for own, theirs in speeds))
        show("DDP with its default buckets, tokens/s", [tried[_DDP_BUCKETS[-1]]], 0)


def _ddp(recipe: GPT2Recipe, bucket_megabytes: int) -> Step:
    model = initial_model(recipe)
    wrapped = DistributedDataParallel(model, bucket_cap_mb=bucket_megabytes, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, _BETAS, fused=True)

    def take(step: int) -> float:
        batch = recipe.batch(recipe.draw("train", step).share(dist.get_rank(), 2), model)
        loss = named_sums(wrapped(**batch.on("cpu")))["loss"] / batch.count
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), _CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if step >= _WARM_UP:  # a timed step sends nothing but its gradients
            return loss.item()
        dist.all_reduce(total := loss.detach())
        return total.item() / 2

    return take


if __name__ == "__main__":
    main()
