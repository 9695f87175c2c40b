"""python -m bench.overfit vilbert|optimus: whether a full-size model learns to use its picture or its latent.

Each trains the packaged example, from its pretrained weights, on a set too small to need anything but memory,
and built so that a model that ignores that input cannot fit it. The exit status is 1 if a check fails.
"""

import itertools
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from bench.pairs import show
from bench.vilbert import DATA, captioned_things
from runyard.store.home import Home
from runyard.store.metrics import history

_QUESTIONS, _SENTENCES = 16, 8  # all in each batch
_SHARED = (
    "model.dropout=0 train.micro_batch_size=null train.log_every=5 train.eval_every=null "
    "train.checkpoint_every=null train.checkpoint_minutes=null train.previews=false train.precision=fp32 "
    "optim.warmup_steps=10 resources.cpus=1"
).split()
_OVERRIDES = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")


@click.group()
@click.option(
    "--keep", type=click.Path(path_type=Path), help="A folder in which to leave the data and the run."
)
@click.pass_context
def main(context: click.Context, keep: Path | None) -> None:
    """Each needs 6 GB of memory and 4 GB of disk."""
    context.obj = (keep or Path(context.with_resource(tempfile.TemporaryDirectory()))).resolve()
    context.obj.mkdir(parents=True, exist_ok=True)
    os.environ["RUNYARD_HOME"] = str(context.obj / "home")


@main.command()
@click.option("--coco", type=click.Path(exists=True, path_type=Path), default=DATA / "coco-sample")
@_OVERRIDES
@click.pass_obj
def vilbert(folder: Path, coco: Path, overrides: tuple[str, ...]) -> None:
    """Every question, and every photo, has as many answers "yes" as "no"."""
    own = list(itertools.islice(_opposed_questions(captioned_things(coco)), _QUESTIONS))
    photos = sorted({row["image"] for row in own})
    swapped = [row | {"image": photo} for row in own for photo in photos if photo != row["image"]]
    for name, rows in (("own", own), ("swapped", swapped)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = "data.train=own.jsonl data.valid=own.jsonl data.test=swapped.jsonl data.max_regions=4"
    found = _train(
        folder, "vilbert-vqa", *data.split(), "train.steps=100", f"train.batch_size={len(own)}", *overrides
    )
    _judge(
        ("accuracy, own photo, %", found["valid/accuracy"], "100", found["valid/accuracy"] == 100),
        ("accuracy, other photos, %", found["test/accuracy"], "at most 50", found["test/accuracy"] <= 50),
        # Two answers at even odds, which is the best that the question or the photo alone allows.
        ("loss", found["valid/loss"], "far under 2 ln 2", found["valid/loss"] < math.log(2) / 2),
    )


@main.command()
@click.option("--text", type=click.Path(exists=True, path_type=Path), default=DATA / "snli/train.txt")
@_OVERRIDES
@click.pass_obj
def optimus(folder: Path, text: Path, overrides: tuple[str, ...]) -> None:
    """Without its latent, a decoder loses ln 8 nats a sentence, and always writes the same one."""
    short = dict.fromkeys(line for line in text.read_text().splitlines() if len(line.split()) <= 7)
    sentences = list(short)[:_SENTENCES]
    (folder / "own.txt").write_text("".join(f"{sentence}\n" for sentence in sentences))
    settings = "data.train=own.txt data.valid=own.txt eval.draws=10 train.steps=150 optim.lr=1e-4"
    settings += f" optim.schedule=trapezoid train.batch_size={len(sentences)}"
    found = _train(folder, "optimus-snli", *settings.split(), *overrides)
    written = _runyard(folder, "sample", "last", "--input", "own.txt", stdout=subprocess.PIPE).splitlines()
    exact = sum(ours.strip() == given for ours, given in zip(written, sentences, strict=True))
    for name in ("kl", "au"):  # not `mi`, whose noise over so few sentences is 1.4 nats
        show(name, [found[f"valid/{name}"]])
    drawn, own, other = (found[f"valid/nll{code}"] for code in ("", "_own_code", "_other_code"))
    blind = math.log(_SENTENCES)
    _judge(
        ("sentences written back exactly", exact, f"all {_SENTENCES}", exact == _SENTENCES),
        ("nats, own code", own, f"far under ln {_SENTENCES}", own < blind / 4),
        ("nats, draws from own posterior", drawn, f"far under ln {_SENTENCES}", drawn < blind / 4),
        ("nats, another's code", other, f"over ln {_SENTENCES}", other > blind),
    )


def _opposed_questions(things: dict[Path, list[str]]) -> Iterator[dict[str, str]]:
    """Four for each pair of photos: of both, about a thing that only the one has, or only the other."""
    used: set[Path | str] = set()
    for pair in itertools.combinations(things, 2):
        only = [
            [thing for thing in things[photo] if thing not in things[other] and thing not in used]
            for photo, other in (pair, pair[::-1])
        ]
        if all(only) and used.isdisjoint(pair):
            asked = [names[0] for names in only]
            used.update(pair, asked)
            for photo, thing in itertools.product(pair, asked):
                answer = "yes" if thing in things[photo] else "no"
                yield {"image": str(photo), "question": f"Is there a {thing}?", "answer": answer}


def _train(folder: Path, example: str, *settings: str) -> dict[str, float]:
    """The last value of each metric."""
    _runyard(folder, "run", example, *_SHARED, *settings)
    show("minutes of CPU time", [sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) / 60], 1)
    return {name: value for row in history(Home(folder / "home").run("last")) for name, value in row.items()}


def _runyard(folder: Path, *words: str, **streams: Any) -> str:
    command = [sys.executable, "-m", "runyard", *words]
    return subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, text=True, check=True, **streams
    ).stdout


def _judge(*checks: tuple[str, float, str, bool]) -> None:
    for label, value, wanted, holds in checks:
        show(label, [value], 3, note=wanted if holds else f"FAILED: must be {wanted}")
    sys.exit(not all(holds for *_, holds in checks))


if __name__ == "__main__":
    main()
