"""python -m bench.vilbert wait|index|questions: ViLBERT's share of time for data, and its index's memory."""

import json
import os
import random
import re
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

import click
import numpy as np
import yaml

from bench.pairs import show, watch
from runyard.data.pictures.read import png_bytes
from runyard.recipes import examples
from runyard.recipes.vilbert.recipe import VilbertRecipe
from runyard.train.setup import open_recipe

DATA = Path(__file__).parents[2] / "shared/data"
_VQA = {"Train": (443_757, 82_783), "Val": (214_354, 40_504)}  # questions and pictures
_THINGS = (
    "person man woman dog cat kitchen bathroom toilet table street motorcycle bicycle sink window".split()
)
_PREPARE = """
import json, sys
from runyard.recipes.vilbert.recipe import VilbertRecipe
from runyard.train.setup import open_recipe
recipe = open_recipe(VilbertRecipe, json.loads(sys.argv[1]), None)
recipe.prepare()
print(recipe.size("train"))
"""


@click.group()
def main() -> None:
    """Measure on an otherwise idle machine."""


@main.command()
@click.option("--steps", type=click.IntRange(1), default=3, show_default=True, help="Of the full size.")
@click.option("--batch", type=click.IntRange(1), default=8, show_default=True, help="Of the full size.")
def wait(steps: int, batch: int) -> None:
    """The share of a step that goes to making its batch, with the regions cached."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RUNYARD_CACHE"] = scratch
        _report_wait("vilbert-tiny", {"shapes": 500, "regions": "patches"}, {}, 50)
        full = {"batch_size": batch, "micro_batch_size": None}
        _report_wait("vilbert-vqa", _random_features(Path(scratch)), full, steps)


@main.command()
@click.option("--share", type=click.FloatRange(0.01, 1), default=1.0, help="Of VQA v2's size.")
def index(share: float) -> None:
    """Peak memory and time of preparing as many questions and pictures as VQA v2 has, from zips."""
    with tempfile.TemporaryDirectory() as scratch:
        for title, (questions, pictures) in _VQA.items():
            _write_vqa(Path(scratch), title, int(share * questions), int(share * pictures))
        data = {
            "train": [f"{scratch}/balanced_real_train", f"{scratch}/balanced_real_val[1000:]"],
            "valid": f"{scratch}/balanced_real_val[:1000]",
            "images": f"{scratch}/images",
            "regions": "patches",
        }
        config = json.dumps({"data": data, "model": {"text": None}})
        for label in ("first time", "again"):
            seconds, peak, output = watch([sys.executable, "-c", _PREPARE, config], scratch)
            print(f"Preparing {int(output):,} training questions, {label}")
            show("peak memory, MB", [peak / 1e6], 0, note="under 1,000")
            show("seconds", [seconds], 1)


@main.command()
@click.argument("target", type=click.Path(path_type=Path))
@click.option("--coco", type=click.Path(exists=True, path_type=Path), default=DATA / "coco-sample")
def questions(target: Path, coco: Path) -> None:
    """Write JSON Lines that ask of COCO's photos whether their captions name a thing."""
    chooser, rows = random.Random(0), []
    for photo, named in captioned_things(coco).items():
        absent = chooser.sample([thing for thing in _THINGS if thing not in named], len(named) or 1)
        rows += [
            {
                "image": str(photo),
                "question": f"Is there a {thing}?",
                "answer": "yes" if thing in named else "no",
            }
            for thing in named + absent
        ]
    target.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"{target}: {len(rows)} questions")


def captioned_things(coco: Path) -> dict[Path, list[str]]:
    """The common things that each photo's captions name."""
    found = {}
    for file in sorted(coco.glob("annotations/captions_*.json")):
        content, folder = json.loads(file.read_bytes()), coco.resolve() / file.stem.removeprefix("captions_")
        for image in content["images"]:
            said = " ".join(
                note["caption"] for note in content["annotations"] if note["image_id"] == image["id"]
            )
            found[folder / image["file_name"]] = [
                thing for thing in _THINGS if re.search(rf"\b{thing}\b", said.lower())
            ]
    return found


def _report_wait(example: str, data: dict[str, Any], train: dict[str, Any], steps: int) -> None:
    from runyard.train.device.hardware import choose_hardware
    from runyard.train.engine.trainer import Trainer

    config = yaml.safe_load(examples()[example].read_bytes())["config"]
    config["model"]["text"] = None  # the same arithmetic as BERT's layers, without the download
    recipe = open_recipe(VilbertRecipe, {**config, "data": data, "train": config["train"] | train}, None)
    recipe.prepare()
    hardware = choose_hardware(recipe.config.train.model_copy(update={"device": "cpu"}), None, {})
    hardware.activate()
    trainer, timed = Trainer(recipe, hardware), []
    for step in range(steps + 1):
        started = time.perf_counter()
        recipe.batch(recipe.draw("train", step), trainer.model)  # before the step, which then finds it warm
        between = time.perf_counter()
        trainer.step(step, 1e-5)
        timed.append((between - started, time.perf_counter() - between))
    size = recipe.config.train.batch_size
    print(f"{example}, {size} questions a step, {hardware.precision}, {hardware.threads} threads")
    show("making the batch, ms", (1000 * batch for batch, _ in timed[1:]))
    show("the whole step, ms", (1000 * whole for _, whole in timed[1:]), 0)
    show("share of the step, %", (100 * batch / whole for batch, whole in timed[1:]), note="under 5")


def _random_features(folder: Path, pictures: int = 200) -> dict[str, Any]:
    """As many regions, as wide, as the detector gives at most."""
    generator = np.random.default_rng(0)
    np.savez(
        folder / "regions.npz",
        image_ids=np.arange(pictures),
        features=generator.standard_normal((pictures, 100, 1280), np.float32),
        boxes=generator.random((pictures, 100, 4)),
    )
    rows = [
        {
            "image": at % pictures,
            "question": "What is the man on the left holding?",
            "answers": [str(at)] * 10,
        }
        for at in range(3000)
    ]
    (folder / "own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"train": str(folder / "own.jsonl"), "features": str(folder / "regions.npz")}


def _write_vqa(folder: Path, title: str, questions: int, pictures: int) -> None:
    """Real questions and annotations, repeated under new numbers. Every picture is the same few pixels."""
    subset, first = f"{title.lower()}2014", 10**6 * (title == "Val")
    for kind, prefix in (("questions", "v2_OpenEnded"), ("annotations", "v2")):
        real = json.loads(next(DATA.glob(f"vqa-v2-text/train/*{kind}.json")).read_bytes())[kind]
        rests = [json.dumps({key: row[key] for key in row if not key.endswith("_id")})[1:] for row in real]
        path = folder / f"v2_{kind.title()}_{title}_mscoco.zip"
        with (
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            archive.open(f"{prefix}_mscoco_{subset}_{kind}.json", "w") as file,
        ):
            for at in range(questions):
                opening = ", " if at else f'{{"{kind}": ['
                ids = f'"question_id": {first + at}, "image_id": {first + at * pictures // questions}'
                file.write(f"{opening}{{{ids}, {rests[at % len(rests)]}".encode())
            file.write(b"]}")
    (folder / "images").mkdir(exist_ok=True)
    picture = png_bytes(np.zeros((8, 8, 3), np.uint8))
    with zipfile.ZipFile(folder / f"images/{subset}.zip", "w") as archive:
        for number in range(first, first + pictures):
            archive.writestr(f"{subset}/COCO_{subset}_{number:012}.png", picture)


if __name__ == "__main__":
    main()
