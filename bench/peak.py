"""The best matrix-product rate that PyTorch reaches on this machine's CPU."""

import functools
import time
from collections.abc import Callable

import torch

from bench.pairs import show
from runyard.base.allocator import keep_freed_memory
from runyard.base.processes import usable_cpus
from runyard.train.device.hardware import Hardware, has_fast_bf16

_SHAPES = ((1024, 768, 3072), (1024, 3072, 768), (2048, 2048, 2048))
_SECONDS_EACH = 0.7


def report() -> dict[str, float]:
    """Operations a second, for each precision that the hardware has."""
    hardware = Hardware("cpu", "fp32", usable_cpus())
    torch.set_num_threads(hardware.threads)
    keep_freed_memory()
    print(f"Matrix products: {hardware.processor()}, {hardware.threads} threads, torch {torch.__version__}")
    dtypes = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if has_fast_bf16("cpu") else {})
    rates = {name: max(_best_rate(*shape, dtype) for shape in _SHAPES) for name, dtype in dtypes.items()}
    for name, rate in rates.items():
        show(f"peak in {name}, GFLOP/s", [rate / 1e9], 0)
    return rates


def _best_rate(rows: int, inner: int, columns: int, dtype: torch.dtype) -> float:
    x, weight = torch.randn(rows, inner, dtype=dtype), torch.randn(columns, inner, dtype=dtype)
    ways = [functools.partial(torch.mm, x, other) for other in (weight.T, weight.T.contiguous())]
    if torch.backends.mkldnn.is_available():  # on AMD processors, oneDNN can beat the default for fp32
        ways.append(functools.partial(torch.ops.mkldnn._linear_pointwise, x, weight, None, "none", [], ""))
    return 2 * rows * inner * columns / min(map(_shortest, ways))


def _shortest(work: Callable[[], object]) -> float:
    timings: list[float] = []
    while len(timings) < 3 or sum(timings) < _SECONDS_EACH:
        started = time.perf_counter()
        work()
        timings.append(time.perf_counter() - started)
    return min(timings)
