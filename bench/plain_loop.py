"""The peer for time to loss: nanoGPT's settings for a CPU, as a plain PyTorch loop. Takes TEXT SEED."""

import json
import math
import sys
from pathlib import Path

import torch
from plain_gpt import Model, adamw
from torch import nn

LAYERS, HEADS, WIDTH, CONTEXT = 4, 4, 128, 64
BATCH, STEPS, WARM_UP, PEAK_RATE, FINAL_RATE = 12, 2000, 100, 1e-3, 1e-4


def rate(step: int) -> float:
    if step < WARM_UP:
        return PEAK_RATE * (step + 1) / WARM_UP
    height = (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP))) / 2
    return FINAL_RATE + height * (PEAK_RATE - FINAL_RATE)


def main(path: str, seed: str) -> None:
    torch.manual_seed(int(seed))
    alphabet, ids = torch.tensor(list(Path(path).read_bytes())).unique(return_inverse=True)
    cut = len(ids) * 9 // 10
    train, valid = ids[:cut].unfold(0, CONTEXT + 1, 1), ids[cut:].unfold(0, CONTEXT + 1, CONTEXT)
    model = Model(len(alphabet), LAYERS, HEADS, WIDTH, CONTEXT, bias=False)
    optimizer = adamw(model)
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        model(train[torch.randint(len(train), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        loss = sum(float(model(windows)) * len(windows) for windows in valid.split(32)) / len(valid)
    print(json.dumps([{"valid/loss": loss}]))


if __name__ == "__main__":
    main(*sys.argv[1:])
