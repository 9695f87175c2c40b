"""Triton kernels for NVIDIA GPUs. Each has a PyTorch twin, which runs wherever it cannot."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

loaded: dict[str, Callable[..., Any]] = {}
"""By name. Empty until `load`, so that models neither import Triton nor ask the compiler to trace a check."""


def load() -> None:
    import torch

    if can_build_kernels():
        from runyard.nn.kernels import cross_entropy

        loaded["cross_entropy"] = cross_entropy.score
        if torch.cuda.get_device_capability() == (9, 0):  # their tiles were chosen on this generation
            from runyard.nn.kernels import causal_attention, gelu_layer

            loaded["gelu_layer"] = gelu_layer.gelu_layer
            loaded["causal_attention"] = causal_attention.causal_attention


@functools.cache
def can_build_kernels() -> bool:
    """Triton needs an Ampere card or a later one, and builds its launchers with a C compiler."""
    import torch

    return (
        torch.version.cuda is not None
        and torch.cuda.is_available()
        and torch.cuda.get_device_capability() >= (8, 0)
        and importlib.util.find_spec("triton") is not None
        and bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
        and Path(sysconfig.get_path("include"), "Python.h").exists()
    )
