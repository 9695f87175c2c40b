"""python -m bench.dalle [step] [sample]: L16 beside `dalle-pytorch`, and its sampling without a cache.

Both sides run in this process, so both gain from runyard's allocator settings. `dalle_peer.py` says how to
install the peer.

The peer has sparse and masked attention, and the faster one counts. On a CPU without bf16, three quarters of
a block's time is matrix products that both sides share. A cached token costs one reading of the weights
however few pictures there are, so the cache gains less for one picture.
"""

import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
import torch
import yaml

from bench import dalle_peer
from bench.pairs import alternate, show
from runyard.nn.decoding import choose_tokens, generate
from runyard.nn.models.image_autoencoder import ImageAutoencoder
from runyard.recipes import examples
from runyard.recipes.dalle.image_tokens import ImageTokens
from runyard.recipes.dalle.options import Drawing
from runyard.recipes.dalle.recipe import DalleRecipe
from runyard.recipes.image_tokenizer.config import Autoencoder
from runyard.train.device.hardware import Hardware, choose_hardware
from runyard.train.engine.trainer import Trainer, initial_model
from runyard.train.setup import open_recipe

_EVERY = 32  # without a cache, one token in this many is timed: all of them would take far too long


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(["step", "sample"]))
@click.option("--pairs", type=click.IntRange(1), default=3, show_default=True, help="Alternating pairs.")
@click.option("--batch", type=click.IntRange(2), default=3, show_default=True, help="L16's step has 24.")
@click.option(
    "--micro-batch", type=click.IntRange(2), default=3, show_default=True, help="The peer fails on 1."
)
@click.option("--pictures", type=click.IntRange(1, 28), default=Drawing.count, help="Drawn at once.")
@click.option("--layers", type=click.IntRange(1), default=16, show_default=True)
@click.option("--threads", type=click.IntRange(1), help="[default: every core]")
@click.option("--eager", is_flag=True, help="Keep runyard from compiling, as it does on a GPU.")
def main(
    rows: tuple[str, ...],
    pairs: int,
    batch: int,
    micro_batch: int,
    pictures: int,
    layers: int,
    threads: int | None,
    eager: bool,
) -> None:
    """Measure on an otherwise idle machine with 8 GB of memory free."""
    config = yaml.safe_load(examples()["dalle-L16"].read_bytes())["config"]
    config["data"]["shapes"], config["model"]["layers"] = 32, layers
    config["train"] |= {
        "batch_size": batch,
        "micro_batch_size": micro_batch,
        "compile": False if eager else "auto",
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RUNYARD_CACHE"] = scratch
        recipe: Any = open_recipe(DalleRecipe, config, None)
        shape = Autoencoder().model_dump()  # untrained: which tokens the pictures have costs nothing
        weights = ImageAutoencoder(**shape).state_dict()
        recipe.image_tokens = ImageTokens({"kind": "fsq", "shape": shape}, weights, "the tokenizer")
        recipe.prepare()
        hardware = choose_hardware(recipe.config.train, threads, {})
        hardware.activate()
        print(f"{hardware.processor()}, {hardware.threads} threads", flush=True)
        if "step" in rows or not rows:
            _report_step(recipe, hardware, pairs)
        if "sample" in rows or not rows:
            _report_sampling(recipe, hardware, pairs, pictures)


def _report_step(recipe: DalleRecipe, hardware: Hardware, pairs: int) -> None:
    config, size = recipe.config, recipe.config.train.micro_batch_size
    print(f"A step of {config.train.batch_size} pictures, {size} at a time, {hardware.precision}", flush=True)
    trainer, rate = Trainer(recipe, hardware), config.optim.lr

    def tokens(step: int) -> torch.Tensor:
        return recipe.batch(recipe.draw("train", step), trainer.model).on(hardware.device)["tokens"]

    for dense in (False, True):
        model = dalle_peer.build(trainer.model, config.model, dense=dense)
        peer = dalle_peer.PlainLoop(model, rate, bf16=hardware.precision == "bf16")
        with torch.no_grad(), _unrestricted():
            expected = float(peer.loss(tokens(0)))
        loss = float(trainer.step(0, rate)[0]["train/loss"])
        if abs(loss / expected - 1) > (1e-4 if hardware.precision == "fp32" else 1e-2):
            raise click.ClickException(f"the two sides differ: the losses are {loss} and {expected}.")
        ours = _timed(lambda step: trainer.step(step, rate), hardware)
        theirs = _timed(lambda step, peer=peer: _unrestricted()(peer.step)(tokens(step), size), hardware)
        for side in (theirs,) if hardware.device == "cpu" else (ours, theirs) * 4:  # allocates, and compiles
            side()
        results, name = alternate(ours, theirs, pairs), f"dalle-pytorch, {'masked' if dense else 'sparse'}"
        show("runyard, seconds", (own for own, _ in results), 3)
        show(f"{name}, seconds", (other for _, other in results), 3)
        show(f"runyard / {name}, speed", (other / own for own, other in results))
        del model, peer, theirs


@contextlib.contextmanager
def _unrestricted() -> Iterator[None]:
    """On a GPU runyard keeps to deterministic kernels. The peer need not, and its loss has none."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(before)


@torch.no_grad()
def _report_sampling(recipe: DalleRecipe, hardware: Hardware, pairs: int, pictures: int) -> None:
    print(f"Sampling {pictures} pictures, fp32", flush=True)
    model: Any = initial_model(recipe).to(hardware.device).eval()
    captions = [own[0] for own in recipe.splits["train"].captions[:pictures]]
    text = torch.tensor(recipe.text.inputs(captions, recipe.config.model.text_length), device=hardware.device)
    cells, top_k = recipe.vocabulary.grid**2, recipe.config.eval.top_k
    draws = torch.rand(cells, pictures, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    drawn = []

    def cached(_: int) -> None:
        drawn.append(torch.cat([text, generate(model, text, cells, seed=0, top_k=top_k)], 1))

    def uncached(_: int) -> None:
        for cell in range(_EVERY // 2, cells, _EVERY):
            place = text.shape[1] + cell
            chosen = choose_tokens(model.next_logits(drawn[0][:, :place], None), draws[cell], 1.0, top_k, 1.0)
            if chosen.tolist() != drawn[0][:, place].tolist():
                raise click.ClickException(f"the two sides draw different tokens for cell {cell}.")

    results = alternate(_timed(cached, hardware), _timed(uncached, hardware), pairs)
    show("with the cache, seconds", (own for own, _ in results))
    show("a full pass for each token, seconds", (other * _EVERY for _, other in results))
    show("with / without, speed", (other * _EVERY / own for own, other in results), 1)


def _timed(work: Callable[[int], object], hardware: Hardware) -> Callable[[], float]:
    steps = itertools.count(1)

    def seconds() -> float:
        started = time.perf_counter()
        work(next(steps))
        if hardware.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    return seconds


if __name__ == "__main__":
    main()
