"""A GPT-2 117M training step at context 1024: runyard beside Hugging Face Trainer."""

import statistics
from pathlib import Path

from bench.pairs import Measured, alternate, run_peer, run_runyard, show

_WARM_UP, _TIMED = 3, 4  # steps
_OPERATIONS_PER_TOKEN = 6 * 124_439_808 + 12 * 12 * 768 * 1024


def report(text: Path, pairs: int, peak_rates: dict[str, float]) -> None:
    precision = "bf16" if "bf16" in peak_rates else "fp32"
    steps = _WARM_UP + _TIMED
    print(f"GPT-2 117M step, 1 x 1024 tokens, AdamW with clipping, {precision}", flush=True)
    settings = ["train.batch_size=1", f"train.steps={steps}", "train.log_every=1", "train.device=cpu"]
    results = alternate(
        lambda: run_runyard("--recipe", "gpt2", f"data.train={text}", "data.valid_fraction=0", *settings),
        lambda: run_peer("hf_trainer.py", str(text), str(steps), precision),
        pairs,
    )
    speeds = [(_speed(ours), _speed(theirs)) for ours, theirs in results]
    reach = "reach 2" if precision == "bf16" else "reach 1.1"
    shares = [100 * ours * _OPERATIONS_PER_TOKEN / max(peak_rates.values()) for ours, _ in speeds]
    show("runyard, tokens/s", (ours for ours, _ in speeds), 0)
    show("Hugging Face Trainer, tokens/s", (theirs for _, theirs in speeds), 0)
    show("runyard / Trainer, speed", (ours / theirs for ours, theirs in speeds), note=reach)
    show("runyard, % of the peak", shares, 0, "aim 85")
    show("runyard, peak GB", (ours.peak_bytes / 1e9 for ours, _ in results))
    show("Hugging Face Trainer, peak GB", (theirs.peak_bytes / 1e9 for _, theirs in results))
    memory = (ours.peak_bytes / theirs.peak_bytes for ours, theirs in results)
    show("runyard / Trainer, memory", memory, note="reach 0.75, aim 0.5")


def _speed(measured: Measured) -> float:
    return statistics.harmonic_mean(row["tokens_per_s"] for row in measured.rows[_WARM_UP:])
