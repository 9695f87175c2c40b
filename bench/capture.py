"""python -m bench.capture [STEPS [PAIRS]]: the share of a script's time that capturing its metrics takes."""

import sys
import tempfile
from pathlib import Path

from bench.pairs import alternate, run_runyard, show

# A small network, whose step takes milliseconds, reports three values at every step.
_SCRIPT = """
import json, os, sys, time, torch
library, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
torch.set_num_threads(1)
net = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 512))
x = torch.randn(256, 512)

# The hook's work is timed directly too, since it is smaller than the difference between two equal runs.
inside = 0.0
if "runyard_capture" in sys.modules:
    from runyard_capture import calls
    def timed(*arguments, safely=calls.safely, **options):
        global inside
        began = time.perf_counter()
        result = safely(*arguments, **options)
        inside += time.perf_counter() - began
        return result
    calls.safely = timed

def loop(report):
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        (loss := (net(x) - x).square().mean()).backward()
        optimizer.step()
        report({"loss": loss.item(), "rate": 1e-3, "seen": step * 256}, step)

if library == "tensorboard":
    from torch.utils.tensorboard import SummaryWriter
    writer = SummaryWriter("logs")
    train = lambda: loop(lambda values, step: [writer.add_scalar(*pair, step) for pair in values.items()])
elif library == "wandb":
    import wandb
    wandb.init(mode="disabled")
    train = lambda: loop(lambda values, step: wandb.log(values, step=step))
else:
    import transformers
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net
        def forward(self, labels):
            return {"loss": (self.net(x) - x).square().mean()}
    settings = transformers.TrainingArguments(
        "out", max_steps=steps, logging_steps=1, save_strategy="no", use_cpu=True, report_to=[]
    )
    train = transformers.Trainer(Model(), settings, train_dataset=[{"labels": 0}] * 8 * steps).train

inside, began = 0.0, time.perf_counter()
train()
with open(os.environ["RUNYARD_OUTPUT"] + "/metrics.json", "w") as file:
    json.dump({"loop_seconds": time.perf_counter() - began, "hook_seconds": inside}, file)
"""


def _measure(script: Path, library: str, steps: int, capture: str) -> dict[str, float]:
    run = run_runyard(
        f"env.RUNYARD_CAPTURE='{capture}'", "--", sys.executable, str(script), library, str(steps)
    )
    return {**next(row for row in run.rows if "loop_seconds" in row), "whole": run.seconds}


def report(steps: int = 1000, pairs: int = 3) -> None:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(_SCRIPT)
        for library in ("tensorboard", "wandb", "trainer"):
            _compare(script, library, steps, pairs)


def _compare(script: Path, library: str, steps: int, pairs: int) -> None:
    print(f"Capture from {library}", flush=True)
    runs = alternate(
        lambda: _measure(script, library, steps, "on"), lambda: _measure(script, library, steps, "off"), pairs
    )
    show("a step, ms", [1e3 * off["loop_seconds"] / steps for _, off in runs])
    show("in the hook, microseconds a step", [1e6 * on["hook_seconds"] / steps for on, _ in runs], 0)
    show(
        "in the hook, percent of the loop", [100 * on["hook_seconds"] / on["loop_seconds"] for on, _ in runs]
    )
    show("whole run, captured / not", [on["whole"] / off["whole"] for on, off in runs], 3)


if __name__ == "__main__":
    report(*map(int, sys.argv[1:]))
