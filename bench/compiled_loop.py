"""The peer on a GPU: nanoGPT's way of training, with the whole model compiled. Takes TOKENS CASE.

As there: autocast to bf16, TF32, fused AdamW, clipping, pinned batches and a padded vocabulary. It is not
made repeatable, so PyTorch is free to choose its fastest attention.
"""

import json
import sys
import time

import numpy as np
import torch
from plain_gpt import Model, adamw


def main(path: str, settings: str) -> None:
    case = json.loads(settings)
    shape, device = case["model"], case["device"]
    torch.set_float32_matmul_precision("high")
    if shape["vocab_size"] > 1000:
        shape["vocab_size"] += -shape["vocab_size"] % 64
    with torch.device(device):
        model = Model(**shape)
    optimizer, compiled = adamw(model, lr=3e-4, fused=True), torch.compile(model, disable=device == "cpu")
    windows = np.lib.stride_tricks.sliding_window_view(np.memmap(path, np.uint16, "r"), shape["context"] + 1)
    chooser, passes = np.random.default_rng(0), case["batch"] // case["peer_micro_batch"]
    rows = []
    for _ in range(case["intervals"]):
        started = time.perf_counter()
        for _ in range(case["steps"]):
            for _ in range(passes):
                starts = chooser.integers(len(windows), size=case["peer_micro_batch"])
                batch = torch.from_numpy(windows[starts].astype(np.int64))
                if device == "cuda":
                    batch = batch.pin_memory().to(device, non_blocking=True)
                with torch.autocast(device, torch.bfloat16):
                    loss = compiled(batch) / passes
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the GPU
        tokens = case["steps"] * case["batch"] * shape["context"]
        rows.append({"tokens_per_s": tokens / (time.perf_counter() - started)})
    peak = torch.cuda.max_memory_reserved() if device == "cuda" else 0
    print(json.dumps([{**row, "gpu/memory_gb": peak / 1e9} for row in rows]))


if __name__ == "__main__":
    main(*sys.argv[1:])
