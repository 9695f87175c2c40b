"""python -m bench.gpt2 [perplexity] [finetune] [memory] [estimate]: GPT-2 at full size. None is a timing."""

import json
import math
import sys
import tempfile
from pathlib import Path

import click
import torch
import transformers

from bench.pairs import run_runyard, show, watch
from runyard.data.tokenizers import GPT2
from runyard.store.home import Home
from runyard.store.metrics import history

_DATA = Path(__file__).parents[2] / "shared/data"
_ROWS = ("perplexity", "finetune", "memory", "estimate")
_CONTEXT = 1024
_FIRST_LINES = 120
_FINETUNE_STEPS = 30
_ESTIMATED = (
    "train.precision=fp32 train.batch_size=2 train.micro_batch_size=2",
    "train.precision=fp32 train.batch_size=2 train.micro_batch_size=1 train.activation_checkpointing=true",
    "train.precision=fp32 train.batch_size=2 train.micro_batch_size=1 model.context=256",
    "train.precision=bf16 train.batch_size=2 train.micro_batch_size=1 model.context=16",  # slow if emulated
)


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(_ROWS))
@click.option(
    "--whole", is_flag=True, help=f"All of WikiText-2's test set, not its first {_FIRST_LINES} lines."
)
@click.option("--stride", type=click.IntRange(1, _CONTEXT), default=_CONTEXT, show_default=True)
@click.option("--precision", type=click.Choice(["auto", "fp32", "bf16"]), default="auto", help="For memory.")
@click.option("--threads", type=click.IntRange(1), default=1, show_default=True)
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default=_DATA,
    help="Holds wikitext-2/wiki.test.raw and tinyshakespeare/input.txt.",
)
def main(rows: tuple[str, ...], whole: bool, stride: int, precision: str, threads: int, data: Path) -> None:
    """Measure the given rows, or all of them."""
    torch.set_num_threads(threads)
    common = [f"resources.cpus={threads}", "train.device=cpu"]
    shakespeare = f"data.train={data}/tinyshakespeare/input.txt"
    for row in rows or _ROWS:
        if row == "perplexity":
            _perplexity(data / "wikitext-2/wiki.test.raw", None if whole else _FIRST_LINES, stride, common)
        elif row == "finetune":
            _finetune([shakespeare, *common])
        elif row == "memory":
            _memory([shakespeare, f"train.precision={precision}", *common])
        else:
            _estimates([shakespeare, *common])


def _perplexity(file: Path, limit: int | None, stride: int, settings: list[str]) -> None:
    lines = file.read_text(encoding="utf-8").splitlines(keepends=True)[:limit]
    text = "\n\n".join(line if line.strip() else "" for line in lines)  # as Hugging Face's guide joins them
    print(f"Perplexity of {GPT2} on {len(lines):,} lines of WikiText-2, stride {stride}, fp32", flush=True)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".txt") as joined:
        print(text, end="", file=joined, flush=True)
        scoring = [f"data.valid={joined.name}", f"eval.stride={stride}", f"model.context={_CONTEXT}"]
        exact = ["train.steps=0", "train.precision=fp32", "train.batch_size=1"]
        (ours,) = run_runyard("gpt2-finetune", *scoring, *exact, *settings).rows
    show("runyard", [ours["valid/perplexity"]], 4, f"{ours['valid/tokens']:,.0f} tokens scored")
    theirs, scored = _perplexity_in_transformers(text, stride)
    show("transformers", [theirs], 4, f"{scored:,} tokens scored")
    if scored != ours["valid/tokens"] or not math.isclose(theirs, ours["valid/perplexity"], rel_tol=1e-4):
        sys.exit("the two differ.")


@torch.no_grad()
def _perplexity_in_transformers(text: str, stride: int) -> tuple[float, int]:
    model = transformers.GPT2LMHeadModel.from_pretrained(GPT2).eval()
    ids = transformers.AutoTokenizer.from_pretrained(GPT2)(text, return_tensors="pt", verbose=False).input_ids
    total, scored, start, seen = 0.0, 0, 0, 0
    while seen < ids.shape[1]:
        window = ids[:, start : start + _CONTEXT]
        labels = window.clone()
        labels[:, : max(1, seen - start)] = -100
        if count := int((labels != -100).sum()):
            total += count * float(model(window, labels=labels, use_cache=False).loss)
        scored, seen, start = scored + count, start + window.shape[1], start + stride
    return math.exp(total / scored), scored


def _finetune(settings: list[str]) -> None:
    print(f"Fine-tuning {GPT2} on tinyshakespeare, {_FINETUNE_STEPS} steps of 2 x 256 tokens", flush=True)
    small = ["gpt2-finetune", "train.batch_size=2", "data.max_held_back_tokens=8192", *settings]
    before, after = (
        run_runyard(*small, f"train.steps={steps}").rows[-1]["valid/loss"] for steps in (0, _FINETUNE_STEPS)
    )
    show("validation loss before", [before], 3)
    show("validation loss after", [after], 3)
    if after >= before:
        sys.exit("the loss did not fall.")


def _memory(settings: list[str]) -> None:
    print("gpt2-1558M with Adafactor, context 64, 2 micro-batches a step: 2 steps, then a resume", flush=True)
    short = [
        "model.context=64",
        "train.batch_size=2",
        "train.micro_batch_size=1",
        "data.max_held_back_tokens=64",
    ]
    steps = ["train.steps=2", "train.log_every=1", "optim.schedule=constant"]
    commands = {"run": ["gpt2-1558M", *short, *steps, *settings], "resume": ["1", "train.steps=3"]}
    with tempfile.TemporaryDirectory() as scratch:
        for name, words in commands.items():
            _, peak, _ = watch([sys.executable, "-m", "runyard", name, *words], scratch)
            show(f"{name}, peak GiB", [peak / 2**30], note=f"{peak / 1e9:.2f} GB; within 16")
        run = Home(Path(scratch, "home")).run("1")
        training = run.latest().training()
        if training is None or training.start_step != 2:
            sys.exit("the resume did not start from the checkpoint.")
        print(f"  precision {training.choices['precision']}")
        for row in history(run):
            for name in row.keys() & {"train/loss", "valid/loss"}:
                show(f"step {row['step']}, {name}", [row[name]], 3)


def _estimates(settings: list[str]) -> None:
    print("Estimated and measured peaks of gpt2-117M, two steps", flush=True)
    short = ["gpt2-117M", "train.steps=2", "data.valid_fraction=0", *settings]
    for case in _ESTIMATED:
        words = [*short, *case.split()]
        with tempfile.TemporaryDirectory() as scratch:
            _, _, plan = watch([sys.executable, "-m", "runyard", "plan", "--json", *words], scratch)
        print(f"  {case}")
        show("estimate, GiB", [json.loads(plan)[0]["estimate"]["memory"] / 2**30])
        show("measured, GiB", [run_runyard(*words).peak_bytes / 2**30])


if __name__ == "__main__":
    main()
