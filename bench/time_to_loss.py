"""The whole command's time to a validation loss of 1.88 on character tinyshakespeare."""

import itertools
import sys
from pathlib import Path

from bench.pairs import Measured, alternate, run_peer, run_runyard, show

_TARGET = 1.88
_FIRST_SEED = 1  # each pair takes the next; gpt2-speedrun was tuned on seeds from 100 on


def report(text: Path, pairs: int) -> None:
    print(f"Time to validation loss {_TARGET}, whole command, nothing cached", flush=True)
    our_seeds, their_seeds = itertools.count(_FIRST_SEED), itertools.count(_FIRST_SEED)
    settings = [f"data.train={text}", "train.device=cpu"]
    results = alternate(
        lambda: run_runyard("gpt2-speedrun", *settings, f"train.seed={next(our_seeds)}"),
        lambda: run_peer("plain_loop.py", str(text), str(next(their_seeds))),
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
