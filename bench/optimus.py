"""python -m bench.optimus: the full-size Optimus step beside a plain loop, and the memory that MI takes.

Both sides run in this process, on the same batches, so both gain from runyard's allocator settings.

Little can be gained on a CPU: sorted batches hold under 10% padding on most steps, and both sides spend most
of a step in the same matrix products.
"""

import itertools
import resource
import time
from collections.abc import Callable
from pathlib import Path

import click
import torch
import yaml

from bench.optimus_peer import PlainLoop
from bench.pairs import alternate, show
from runyard.recipes import examples
from runyard.recipes.optimus.metrics import mutual_information
from runyard.recipes.optimus.recipe import OptimusRecipe
from runyard.train.device.hardware import choose_hardware
from runyard.train.engine.trainer import Trainer
from runyard.train.setup import open_recipe

_SNLI = Path(__file__).parents[2] / "shared/data/snli/train.txt"


@click.command()
@click.option("--pairs", type=click.IntRange(1), default=5, show_default=True, help="Alternating pairs.")
@click.option("--threads", type=click.IntRange(1), help="[default: every core]")
@click.option("--attention", type=click.Choice(["eager", "sdpa"]), default="sdpa", help="The peer's.")
@click.option("--text", type=click.Path(exists=True, path_type=Path), default=_SNLI, help="SNLI's train.txt.")
def main(pairs: int, threads: int | None, attention: str, text: Path) -> None:
    """Measure on an otherwise idle machine with 12 GB of memory free."""
    config = yaml.safe_load(examples()["optimus-snli"].read_bytes())["config"]
    config["data"], config["train"]["device"] = {"train": str(text)}, "cpu"
    recipe = open_recipe(OptimusRecipe, config, None)
    hardware = choose_hardware(recipe.config.train, threads, {})
    hardware.activate()
    _report_mutual_information()
    recipe.prepare()
    rate, size = recipe.config.optim.lr, recipe.config.train.batch_size
    print(f"Optimus step, {size} sentences, {hardware.precision}, {hardware.threads} threads", flush=True)
    trainer = Trainer(recipe, hardware)
    peer = PlainLoop(rate, bf16=hardware.precision == "bf16", attention=attention)
    ours = _timed(lambda step: trainer.step(step, rate))
    theirs = _timed(
        lambda step: peer.step(dict(recipe.batch(recipe.draw("train", step), trainer.model).inputs))
    )
    for side in (ours, theirs) * 2:  # the first steps allocate the optimizer's state and grow the heap
        side()
    results = alternate(ours, theirs, pairs)
    show("runyard, seconds", (own for own, _ in results))
    show("plain loop, seconds", (other for _, other in results))
    show("runyard / plain loop, speed", (other / own for own, other in results))
    if peer.bf16:
        peer.bf16 = False  # as the original runs
        show(
            "runyard / plain loop in fp32, speed", (other / own for own, other in alternate(ours, theirs, 2))
        )


def _timed(take_step: Callable[[int], object]) -> Callable[[], float]:
    steps = itertools.count()

    def seconds() -> float:
        started = time.perf_counter()
        take_step(next(steps))
        return time.perf_counter() - started

    return seconds


def _report_mutual_information() -> None:
    """Runs first, while the process's peak memory is still what it holds."""
    print("Mutual information over 10,000 sentences, 32 dimensions", flush=True)
    means, log_variances, latents = torch.randn(3, 10_000, 32, dtype=torch.float64)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    show("seconds", [_timed(lambda _: mutual_information(means, log_variances, latents))()])
    show(
        "growth of peak memory, MB", [(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024], 0
    )


if __name__ == "__main__":
    main()
