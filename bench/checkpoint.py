"""python -m bench.checkpoint OTHER_CHECKOUT: the pause at a checkpoint of GPT-2 117M, in two versions."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import click

from bench.cases import GPT2_117M, Case
from bench.pairs import alternate, show, watch
from runyard.store.home import Home
from runyard.store.metrics import history

# The trainer asks for `objectives` as a step begins and for `logged` as it ends, and saves in between.
_RECIPE = """
import time
from runyard.recipes import recipe_class

class Timed(recipe_class("gpt2")):
    ended = None

    def objectives(self, step):
        self.began = time.perf_counter()
        self.pause = self.began - (self.ended or self.began)
        return super().objectives(step)

    def logged(self, step):
        self.ended = time.perf_counter()
        return {"pause": self.pause, "seconds": self.ended - self.began}
"""
_SAVES = 3


@click.command()
@click.argument("other", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--pairs", type=click.IntRange(1), default=1, show_default=True)
@click.option("--every", type=click.IntRange(3), default=7, show_default=True, help="Steps between saves.")
@click.option("--layers", type=click.IntRange(1), default=12, show_default=True)
def main(other: Path, pairs: int, every: int, layers: int) -> None:
    """Each run pauses three times. The steps between must outlast the writing, or the next pause grows."""
    model = {**GPT2_117M, "layers": layers, "context": 64}  # for short steps; it has 0.6% fewer weights
    sizes = {"batch": 1, "micro_batch": 1, "peer_micro_batch": 1, "steps": 1}
    case = Case(model=model, device="cpu", precision="fp32", intervals=(_SAVES + 1) * every, **sizes)
    print(f"A checkpoint of GPT-2 with {layers} layers and AdamW, beside {other}", flush=True)
    own = Path(__file__).parents[1]
    results = alternate(lambda: _run(own, case, every), lambda: _run(other, case, every), pairs)
    saves = [pair for ours, theirs in results for pair in zip(ours, theirs, strict=True)]
    for index, name in enumerate(("pause", "pause and slower steps")):
        show(f"{name}, seconds", (ours[index] for ours, _ in saves))
        show(f"{name}, the other's seconds", (theirs[index] for _, theirs in saves))
        show(f"{name}, ratio", (ours[index] / theirs[index] for ours, theirs in saves), 3)


def _run(checkout: Path, case: Case, every: int) -> list[tuple[float, float]]:
    """For each checkpoint, the pause, and all the time that training lost until the next."""
    with tempfile.TemporaryDirectory() as scratch:
        (project := Path(scratch, "project")).mkdir()
        (project / "timed.py").write_text(_RECIPE)
        path = os.pathsep.join(map(str, (checkout / "src", project)))
        settings = [*case.job(case.write_tokens(scratch))[2:], f"train.checkpoint_every={every}"]
        job = ["--recipe", "timed:Timed", *settings, f"train.steps={case.intervals}"]
        command = ["env", "-C", str(project), f"PYTHONPATH={path}", sys.executable, "-m", "runyard", "run"]
        watch([*command, *job], scratch)
        rows = history(Home(Path(scratch, "home")).run("last"))
    # Steps that end an interval, since a run's first steps are slower and writing slows those after a save.
    usual = statistics.median(row["seconds"] for row in rows[2 * every - 1 :: every])
    intervals = (rows[start : start + every] for start in range(every, len(rows), every))
    return [
        (steps[0]["pause"], sum(row["pause"] + row["seconds"] - usual for row in steps))
        for steps in intervals
    ]


if __name__ == "__main__":
    main()
