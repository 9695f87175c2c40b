"""How well a run uses its GPU."""

import functools

import torch
from torch import nn

# Dense 16-bit TFLOP/s, by a part of the card's name. The first match counts.
_PEAKS = {"H100 80GB HBM3": 989, "H100 PCIe": 756, "H200 NVL": 835, "H200": 989, "A100": 312}


def gpu_metrics(model: nn.Module, tokens_per_s: float) -> dict[str, float]:
    """`tokens_per_s` is this GPU's share, and counts if the model knows its operations."""
    metrics = {"gpu/memory_gb": torch.cuda.max_memory_reserved() / 1e9}
    if _reports_utilization():
        metrics["gpu/utilization"] = torch.cuda.utilization() / 100
    if operations := getattr(model, "operations_per_token", None):
        metrics["gpu/tflops"] = tflops = operations * tokens_per_s / 1e12
        card = torch.cuda.get_device_name()
        if peak := next((rate for name, rate in _PEAKS.items() if name in card and "MIG" not in card), None):
            metrics["gpu/mfu"] = tflops / peak
    return metrics


@functools.cache
def _reports_utilization() -> bool:
    try:
        torch.cuda.utilization()
    except Exception:  # NVML has errors of its own, as for a slice of a card; AMD's library may be missing
        return False
    return True
