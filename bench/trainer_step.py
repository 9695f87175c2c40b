"""A GPT-2 117M training step at context 1024: runyard beside Hugging Face Trainer."""

import statistics
import tempfile

from bench.cases import GPT2_117M, Case
from bench.pairs import Measured, alternate, run_peer, run_runyard, show

_WARM_UP, _TIMED = 2, 3  # steps
_OPERATIONS_PER_TOKEN = 6 * 124_439_808 + 12 * 12 * 768 * 1024


def report(pairs: int, peak_rates: dict[str, float]) -> None:
    precision = "bf16" if "bf16" in peak_rates else "fp32"
    sizes = {"batch": 1, "micro_batch": 1, "peer_micro_batch": 1, "steps": 1, "intervals": _WARM_UP + _TIMED}
    case = Case(model=GPT2_117M, device="cpu", precision=precision, **sizes)
    print(f"GPT-2 117M step, 1 x 1024 tokens, AdamW with clipping, {precision}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        tokens = case.write_tokens(folder)
        results = alternate(
            lambda: run_runyard(*case.job(tokens), f"train.steps={case.intervals}"),
            lambda: run_peer("hf_trainer.py", tokens, case.for_peer()),
            pairs,
        )
    speeds = [(_speed(ours), _speed(theirs)) for ours, theirs in results]
    shares = [100 * ours * _OPERATIONS_PER_TOKEN / max(peak_rates.values()) for ours, _ in speeds]
    show("runyard, tokens/s", (ours for ours, _ in speeds), 0)
    show("Hugging Face Trainer, tokens/s", (theirs for _, theirs in speeds), 0)
    show("runyard / Trainer, speed", (ours / theirs for ours, theirs in speeds))
    show("runyard, % of the peak", shares, 0)
    show("runyard, peak GB", (ours.peak_bytes / 1e9 for ours, _ in results))
    show("Hugging Face Trainer, peak GB", (theirs.peak_bytes / 1e9 for _, theirs in results))
    memory = (ours.peak_bytes / theirs.peak_bytes for ours, theirs in results)
    show("runyard / Trainer, memory", memory)


def _speed(measured: Measured) -> float:
    return statistics.harmonic_mean(row["tokens_per_s"] for row in measured.rows[_WARM_UP:])
