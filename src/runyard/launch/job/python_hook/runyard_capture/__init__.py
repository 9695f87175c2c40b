"""Takes a script's metrics, samples and settings from its calls to libraries, and continues its training.

Like the hook that imports it, this runs in any version of Python and any environment. A library's part is
loaded only when the script imports that library.
"""

from __future__ import annotations

from runyard_imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A library's module, and the function here that patches it.
_PATCHES = {
    "argparse": "settings.patch_argparse",
    "hydra.core.utils": "settings.patch_hydra",
    "transformers.trainer": "for_transformers.patch",
    "lightning.pytorch": "for_lightning.patch",
    "pytorch_lightning": "for_lightning.patch",
    "lightning.fabric.loggers.csv_logs": "for_lightning.patch_csv_logger",
    "lightning_fabric.loggers.csv_logs": "for_lightning.patch_csv_logger",
    "keras.src.callbacks.callback_list": "for_keras.patch",
    "wandb.sdk.wandb_run": "for_wandb.patch_run",
    "wandb.sdk.lib.noop_run": "for_wandb.patch_disabled_run",
    "wandb.sdk.wandb_init": "for_wandb.patch_init",
    "wandb.sdk.wandb_login": "for_wandb.patch_login",
    "mlflow.tracking.fluent": "for_mlflow.patch_functions",
    "mlflow.tracking.client": "for_mlflow.patch_client",
    "torch.utils.tensorboard.writer": "for_tensorboard.patch_writers",
    "tensorboardX.writer": "for_tensorboard.patch_writers",
    "tensorboardX.event_file_writer": "for_tensorboard.patch_tensorboardx_files",
    "tensorboard.summary.writer.event_file_writer": "for_tensorboard.patch_files",
}


def _patcher(function: str) -> Callable[[Any], None]:
    def patch(module: Any) -> None:
        part, name = function.split(".")
        try:
            getattr(__import__(f"{__name__}.{part}", fromlist=[name]), name)(module)
        except Exception as error:  # such as a version of the library that is laid out differently
            warn_of(module.__name__, error)

    return patch


_warned: set[str] = set()


def warn_of(place: str, error: Exception) -> None:
    """Tells the supervisor, so that nothing is added to the script's own output."""
    if place not in _warned:
        _warned.add(place)
        try:
            from .inbox import send

            cause = f"{type(error).__name__}: {error}"
            send({"warning": f"metrics or settings from {place} may be missing ({cause})"})
        except Exception:
            return


def install() -> None:
    for module, function in _PATCHES.items():
        after_import(module, _patcher(function))
