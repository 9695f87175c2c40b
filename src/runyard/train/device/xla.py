"""`train.device=xla`, for TPUs. XLA records operations, and compiles and runs them when it is told to.

It loads without torch.
"""

import os
from importlib.util import find_spec
from typing import Any

from runyard.base.errors import UserError
from runyard.train.config import RecipeConfig

_runtime: Any = None  # torch_xla, whose import looks for a TPU, so that only a run which asks for it loads it


def require() -> None:
    if find_spec("torch_xla") is None:
        raise UserError("train.device=xla needs torch_xla: install runyard[xla], or use train.device=cpu.")


def check(config: RecipeConfig, recipe_class: Any) -> None:
    """Refuse what cannot train on XLA."""
    # A user's recipe may have fixed shapes without saying so.
    if not recipe_class.fixed_shapes and recipe_class.batch.__module__.startswith("runyard.recipes."):
        raise UserError(
            "this recipe's batches vary in shape, and train.device=xla would compile the model again for "
            "each. Use train.device=cuda or cpu."
        )
    train = config.train
    remedies = {
        "train.micro_batch_size=auto": train.micro_batch_size == "auto" and "give the samples for one device",
        "train.compile=true": train.compile is True and "XLA compiles by itself, so leave it at auto",
        "train.weight_rounding": train.weight_rounding and "save memory with parallel.shard=true",
        "optim.first_moment": config.optim.first_moment != "fp32" and "save memory with parallel.shard=true",
        "parallel.stages": len(config.parallel.stages or ()) > 1 and "use parallel.shard=true",
    }
    for setting, remedy in remedies.items():
        if remedy:
            raise UserError(f"{setting} does not work with train.device=xla; {remedy}.")


def activate() -> None:
    """From here on, all the devices of all hosts act as one, whose tensors may be divided among them."""
    global _runtime
    if _runtime is None:
        _runtime = _load()
        _runtime.runtime.use_spmd()
        device_count()  # starts the runtime: autograd looks for devices only at its first pass


def _load() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # each compilation would warn torch_xla's authors
    import torch_xla

    return torch_xla


def is_tpu() -> bool:
    return _load().runtime.device_type() == "TPU"


def device_count() -> int:
    """Over all hosts."""
    return _runtime.runtime.global_runtime_device_count()


def check_hosts(started: int) -> None:
    """Processes that are not one pod would each repeat the whole work. Only the CPU runtime may."""
    if is_tpu() and (hosts := _runtime.runtime.process_count()) != started:
        raise UserError(f"this TPU takes resources.nodes={hosts}, a node for each host, not {started}.")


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
