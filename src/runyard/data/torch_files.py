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
        if "not in the zipfile format" in str(error) and _is_in_the_old_format(path):
            raise UserError(
                f"{path} is in the format of PyTorch before 1.6, which PyTorch {torch.__version__} no longer "
                "reads safely. Use a PyTorch that does: pip install torch==2.13.0, on Python 3.14 or older."
            ) from None
        raise UserError(f"{path} is cut off or damaged, or was not written by torch.save.") from None


def _is_in_the_old_format(path: Path) -> bool:
    from torch.serialization import MAGIC_NUMBER

    start = pickle.dumps(MAGIC_NUMBER, protocol=2)
    with path.open("rb") as file:
        return file.read(len(start)) == start
