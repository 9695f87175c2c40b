"""Reads what `torch.save` wrote, in its old or its new format, without running any code in it."""

import pickle
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError


def load_restricted(path: Path, classes: Sequence[str] = ()) -> Any:
    """Tensors, numbers, text and containers. An instance of one of `classes` comes back as its attributes.

    `classes` are full names, such as `src.data.dictionary.Dictionary`. None of them is imported.
    """
    import torch

    stand_ins = [(type(name.rpartition(".")[2], (), {}), name) for name in classes]
    try:
        with (
            torch.serialization.safe_globals(list(stand_ins)),
            warnings.catch_warnings(),
            path.open("rb") as file,
        ):
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, OSError) and error.filename:
            raise UserError(f"cannot read {path}: {error.strerror}.") from None
        if isinstance(error, pickle.UnpicklingError) and (wanted := re.search(r"GLOBAL (\S+)", str(error))):
            raise UserError(f"{path} is refused: loading it would run code ({wanted[1]}).") from None
        raise UserError(f"{path} is cut off or damaged, or was not written by torch.save.") from None
