"""The whole command's time to a validation loss of 1.88 on character tinyshakespeare."""

import sys
from pathlib import Path

from bench.pairs import Measured, alternate, run_peer, run_runyard, show

_TARGET = 1.88
_STEPS = 80  # enough for gpt2-tiny to pass the target; its default length goes well beyond it


def report(text: Path, pairs: int) -> None:
    print(f"Time to validation loss {_TARGET}, whole command, nothing cached", flush=True)
    results = alternate(
        lambda: run_runyard("gpt2-tiny", f"data.train={text}", f"train.steps={_STEPS}", "train.device=cpu"),
        lambda: run_peer("plain_loop.py", str(text)),
        pairs,
    )
    show("runyard, validation loss", (_loss(ours) for ours, _ in results), 3)
    show("plain loop, validation loss", (_loss(theirs) for _, theirs in results), 3)
    if any(_loss(ours) >= _TARGET for ours, _ in results):
        sys.exit("runyard did not reach the target, so its time does not count.")
    show("runyard, seconds", (ours.seconds for ours, _ in results), 1)
    show("plain loop, seconds", (theirs.seconds for _, theirs in results), 1)
    show("times sooner", (theirs.seconds / ours.seconds for ours, theirs in results), 1)


def _loss(measured: Measured) -> float:
    return measured.rows[-1]["valid/loss"]
