"""python -m bench.llm [instructions] [gsm8k] [dpo]: a LoRA step on SmolLM2-135M-Instruct, beside TRL.

Each side is a process that takes a step when it is told to, so the two alternate on the same batches.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from bench.pairs import alternate, scratch_environment, show
from runyard.base.allocator import variables_for_training

_CHAT = Path(__file__).parents[2] / "shared/data/chat"
# The file, its settings, the batch, and the micro-batch with which TRL was fastest of those tried.
_CASES = {
    "instructions": ("instructions.json", {}, 16, 4),
    "gsm8k": ("gsm8k-train.jsonl", {"columns": {"instruction": "question", "output": "answer"}}, 8, 1),
    "dpo": ("preferences.json", {}, 8, 2),
}


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(_CASES)))
@click.option("--pairs", type=click.IntRange(1), default=3, show_default=True, help="Steps on each side.")
@click.option(
    "--data", type=click.Path(exists=True, path_type=Path), default=_CHAT, help="The files' folder."
)
@click.option("--trl-micro-batch", type=click.IntRange(1), help="16 gives TRL each batch in one pass.")
@click.option("--dropout", type=float, default=0.0, show_default=True, help="LoRA's, but not in DPO.")
def main(cases: tuple[str, ...], pairs: int, data: Path, trl_micro_batch: int | None, dropout: float) -> None:
    """Print each side's seconds a step and peak memory, and their ratios."""
    for name in cases or _CASES:
        file, settings, batch, micro_batch = _CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            case = {
                "objective": "dpo" if name == "dpo" else "sft",
                "data": {"train": str(data.resolve() / file), "valid_fraction": 0, **settings},
                "steps": pairs,
                "batch": batch,
                "micro_batch": min(batch, trl_micro_batch or micro_batch),
                "dropout": 0.0 if name == "dpo" else dropout,
                "scratch": scratch,
            }
            print(f"{name}: a batch of {batch}, rank 16, fp32; TRL in micro-batches of {case['micro_batch']}")
            with _side("runyard", case) as ours, _side("trl", case) as theirs:
                _report(alternate(lambda: _step(ours), lambda: _step(theirs), pairs))


def _report(results: list[tuple[dict[str, float], dict[str, float]]]) -> None:
    show("runyard, seconds a step", (ours["seconds"] for ours, _ in results))
    show("TRL, seconds a step", (theirs["seconds"] for _, theirs in results))
    show("runyard / TRL, speed", (theirs["seconds"] / ours["seconds"] for ours, theirs in results))
    show("runyard / TRL, speed by CPU time", (theirs["cpu"] / ours["cpu"] for ours, theirs in results))
    ours, theirs = results[-1]
    show("runyard, peak GB", [ours["peak"] / 1e9])
    show("TRL, peak GB", [theirs["peak"] / 1e9])
    show("runyard / TRL, memory", [ours["peak"] / theirs["peak"]])
    ours, theirs = results[0]  # the adapters start at other random values, so later losses differ
    print(f"  first loss: {ours['loss']:.5f} and {theirs['loss']:.5f}", flush=True)


@contextmanager
def _side(name: str, case: dict[str, Any]) -> Iterator[subprocess.Popen[str]]:
    """Started and ready. runyard's writes down the batches that TRL's then reads."""
    env = scratch_environment(case["scratch"]) | (
        variables_for_training(os.environ) if name == "runyard" else {}
    )
    command = [sys.executable, str(Path(__file__).with_name("llm_sides.py")), name, json.dumps(case)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        Path(case["scratch"], name).open("w+") as log,
        subprocess.Popen(command, env=env, text=True, stderr=log, **pipes) as process,
    ):
        try:
            json.loads(process.stdout.readline())
            yield process
        except json.JSONDecodeError:
            print(Path(log.name).read_text()[-3000:], file=sys.stderr)
            raise
        finally:
            process.kill()


def _step(process: subprocess.Popen[str]) -> dict[str, float]:
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


if __name__ == "__main__":
    main()
