"""Chooses the device, precision and threads, and sets the process up to be fast and repeatable."""

import os
import platform
import random
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from runyard.base.allocator import keep_freed_memory, return_freed_memory
from runyard.base.console import notice
from runyard.base.errors import RunyardError, UserError
from runyard.base.processes import usable_cpus
from runyard.nn import kernels
from runyard.train.config import TrainConfig
from runyard.train.device import xla

CUDA_REMEDY = (
    "Install a PyTorch that is built for the CUDA version that `nvidia-smi` shows, or update the driver. "
    "To train on the CPU, give resources.gpus=0."
)


@dataclass(frozen=True)
class Hardware:
    device: str
    precision: str
    threads: int

    def activate(self, *, saves_memory: bool = False, deterministic: bool = True) -> None:
        torch.set_num_threads(self.threads)
        if self.device == "cpu":
            return_freed_memory() if saves_memory else keep_freed_memory()
        elif self.device == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when cuBLAS starts
            torch.use_deterministic_algorithms(deterministic)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
            kernels.load()
        elif self.device == "xla":
            xla.activate()

    def processor(self) -> str:
        """What decides which kernels run, and so the rounding."""
        if self.device == "cuda":
            return torch.cuda.get_device_name() + ("" if kernels.can_build_kernels() else " without Triton")
        if self.device == "xla":
            return "TPU" if xla.is_tpu() else f"XLA on {platform.machine()}"
        bf16 = " with bf16" if has_fast_bf16(self.device) else ""
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{bf16}"


def choose_hardware(
    config: TrainConfig, threads: int | None, earlier: Mapping[str, Any], *, was_given_gpus: bool = False
) -> Hardware:
    """What an `earlier` attempt chose is chosen again wherever this machine allows."""
    device: str = config.device
    wants_cuda = device == "cuda" or (device == "auto" and earlier.get("device") != "cpu")
    if was_given_gpus and wants_cuda and (fault := cuda_fault()):
        raise RunyardError(f"{fault}. {CUDA_REMEDY}")
    if device == "auto":
        device = "cuda" if _is_present("cuda") and earlier.get("device") != "cpu" else "cpu"
    require_device(device)
    precision: str = config.precision
    if precision == "auto":
        precision = "bf16" if has_fast_bf16(device) and earlier.get("precision") != "fp32" else "fp32"
    elif precision == "bf16" and not has_fast_bf16(device):
        notice("warning: this hardware has no bf16 instructions, so train.precision=fp32 would be faster.")
    if 0 < earlier.get("threads", 0) <= max(usable_cpus(), threads or 0):
        threads = earlier["threads"]
    return Hardware(device, precision, threads or usable_cpus())


def cuda_fault() -> str | None:
    """Why PyTorch cannot use a GPU, if it cannot."""
    with warnings.catch_warnings(record=True) as said:  # `is_available` gives its reason only as a warning
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                torch.cuda.init()
                return None
            why = str(said[0].message) if said else "it finds no device"
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            why = str(error)
    if not torch.backends.cuda.is_built():
        why = "it was built without CUDA"
    why = why.strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return f"PyTorch {torch.__version__} cannot use the GPUs: {why}"


def require_device(device: str) -> None:
    if device == "xla":
        xla.require()
    elif not _is_present(device):
        raise UserError(f"train.device is {device}, but PyTorch finds no such device. Use train.device=cpu.")


def has_fast_bf16(device: str) -> bool:
    """From the hardware's features, not from a timing, so that two runs choose alike."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "xla":
        return xla.is_tpu()
    return (
        device == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.cpu._is_avx512_bf16_supported()
    )


def seed_generators(seed: int) -> None:
    """Seed every global generator that a recipe might use. None of their state is ever saved."""
    seed_host_generators(seed)
    xla.seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif _is_present("mps"):
        torch.mps.manual_seed(seed)


def seed_host_generators(seed: int) -> None:
    """All that a forked process may touch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _is_present(device: str) -> bool:
    return device == "cpu" or getattr(torch, device).is_available()
