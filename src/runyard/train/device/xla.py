"""`train.device=xla`, for TPUs. XLA records operations, and compiles and runs them when it is told to."""

from importlib.util import find_spec
from typing import Any

from runyard.base.errors import UserError

_runtime: Any = None  # torch_xla, whose import looks for a TPU, so that only a run which asks for it loads it


def require() -> None:
    if find_spec("torch_xla") is None:
        raise UserError("train.device=xla needs torch_xla: install runyard[xla], or use train.device=cpu.")


def activate() -> None:
    global _runtime
    import torch_xla

    _runtime = torch_xla


def is_tpu() -> bool:
    import torch_xla.runtime

    return torch_xla.runtime.device_type() == "TPU"


def seed(value: int) -> None:
    if _runtime is not None:
        _runtime.manual_seed(value % 2**63)


def run_recorded() -> None:
    """Call where the same operations will follow again, so that one compiled program serves each time."""
    if _runtime is not None:
        _runtime.sync()


def metrics() -> dict[str, float]:
    """A count that keeps rising means that shapes or constants change from step to step."""
    if _runtime is None:
        return {}
    from torch_xla.debug.metrics import metric_data

    return {"xla/compilations": (metric_data("CompileTime") or [0])[0]}
