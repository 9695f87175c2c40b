"""python -m bench.umt: back-translation at the size of UnsupervisedMT's README, with its cache and without.

The text is random, with 60,000 tokens and the sentence lengths of news. An untrained model never ends a
sentence, so its translations run to their limit. They are also cut at the length of their source, which is
about where a trained model's end.

The uncached side also computes the output layer for the last position only. The cache cannot spare that
layer, so it gains less on short translations.
"""

import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast
from unittest import mock

import click
import numpy as np
import yaml

from bench.pairs import alternate, show
from runyard.recipes import examples
from runyard.recipes.umt import translating
from runyard.recipes.umt.model import Translator
from runyard.recipes.umt.recipe import UMTRecipe
from runyard.train.device.hardware import choose_hardware
from runyard.train.engine.trainer import Trainer
from runyard.train.setup import open_recipe

_TOKENS, _SENTENCES, _LENGTHS = 60_000, 4000, range(28, 33)


@click.command()
@click.option("--pairs", type=click.IntRange(1), default=3, show_default=True, help="Alternating pairs.")
@click.option("--threads", type=click.IntRange(1), help="[default: every core]")
def main(pairs: int, threads: int | None) -> None:
    """Measure on an otherwise idle machine with 4 GB of memory free."""
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict("os.environ", RUNYARD_CACHE=scratch):
        recipe = _prepared(Path(scratch))
        hardware = choose_hardware(recipe.config.train, threads, {})
        hardware.activate()
        trainer = Trainer(recipe, hardware)
        model = cast(Translator, trainer.model)
        batch = recipe.training_sets["en-fr-en"].sources(range(recipe.config.train.batch_size))
        print(f"umt-wmt on {hardware.device} in {hardware.precision}, {hardware.threads} threads", flush=True)

        def generate(cached: bool) -> list[list[int]]:
            return translating.translate(model, batch, (0, 1), recipe.config.decode, cached=cached)

        _report_cache("to their limit of up to 59", generate, pairs)
        with mock.patch.object(translating, "length_limit", lambda length: length):
            _report_cache("to their own length", generate, pairs)
            _report_share(trainer, pairs)
            model.float()  # in bf16, rounding decides between an untrained model's near-equal logits
            same = sum(ours == theirs for ours, theirs in zip(generate(True), generate(False), strict=True))
            show("same translations in float32", [same], 0, f"of {len(batch)}")


def _prepared(folder: Path) -> UMTRecipe:
    generator = np.random.default_rng(0)
    for language in ("en", "fr"):
        words = itertools.cycle(generator.permutation(_TOKENS))
        lines = (itertools.islice(words, length) for length in generator.choice(_LENGTHS, _SENTENCES))
        (folder / f"train.{language}").write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    config = yaml.safe_load(examples()["umt-wmt"].read_bytes())["config"]
    config["data"] |= {"train": f"{folder}/train.XX", "tokenizer": "pieces"}
    config["train"] |= {"metric": None}
    recipe = cast(UMTRecipe, open_recipe(UMTRecipe, config | {"embeddings": {"method": "random"}}, None))
    recipe.prepare()
    return recipe


def _report_cache(extent: str, generate: Callable[[bool], object], pairs: int) -> None:
    print(f"Translating 32 sentences of 28 to 32 pieces, {extent}", flush=True)
    generate(True), generate(False)  # each shape's first product is compiled
    results = alternate(lambda: _seconds(generate, True), lambda: _seconds(generate, False), pairs)
    show("cached, seconds", (cached for cached, _ in results))
    show("uncached, seconds", (uncached for _, uncached in results))
    show("cached / uncached, speed", (uncached / cached for cached, uncached in results))


def _report_share(trainer: Trainer, steps: int) -> None:
    print("An iteration: two denoising and two back-translation updates", flush=True)
    translate, generating, results = translating.translate, [], []

    def timed(*arguments: Any, **options: Any) -> list[list[int]]:
        started = time.perf_counter()
        translations = translate(*arguments, **options)
        generating.append(time.perf_counter() - started)
        return translations

    with mock.patch.object(translating, "translate", timed):
        for step in range(steps + 1):
            generating.clear()
            results.append((_seconds(trainer.step, step, trainer.recipe.config.optim.lr), sum(generating)))
    del results[0]  # it allocated the optimizer's state
    show("seconds", (whole for whole, _ in results))
    show("share of generation", (part / whole for whole, part in results), note="under 0.33")


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
