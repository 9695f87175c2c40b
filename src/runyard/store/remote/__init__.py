"""A run's copy in a `model_dir`, in a bucket or on a disk, from which another machine can continue it."""

from runyard.store.remote.claims import ensure_unused, remember, writers_of
from runyard.store.remote.download import download_checkpoint, download_run, holds_run
from runyard.store.remote.mirror import Mirror

__all__ = [
    "Mirror",
    "download_checkpoint",
    "download_run",
    "ensure_unused",
    "holds_run",
    "remember",
    "writers_of",
]
