"""What `runyard.log` takes besides numbers: pictures, texts and tables."""

import io
from typing import Any

_CHANNELS = (1, 3, 4)
_MOST_ROWS = 200


def sample_of(value: Any) -> str | bytes | None:
    """A text, or the bytes of a picture's file. None for anything else."""
    if isinstance(value, str | bytes):
        return value
    buffer = io.BytesIO()
    if hasattr(value, "__fspath__"):
        try:
            with open(value, "rb") as file:
                return file.read()
        except OSError:
            return None
    if hasattr(value, "to_csv"):
        return str(value.head(_MOST_ROWS).to_csv(sep="\t", index=False))
    if hasattr(value, "savefig"):
        value.savefig(buffer, format="png")
    elif hasattr(value, "getbands"):  # PIL's
        (value if value.mode in ("L", "RGBA") else value.convert("RGB")).save(buffer, format="PNG")
    elif getattr(value, "ndim", 0) in (2, 3) and (picture := _picture(value)) is not None:
        picture.save(buffer, format="PNG")
    return buffer.getvalue() or None


def _picture(array: Any) -> Any:
    """Its channels come first or last. Whole numbers run from 0 to 255, and others from 0 to 1."""
    import numpy as np
    from PIL import Image

    if hasattr(array, "detach"):
        array = (array.float() if array.is_floating_point() else array).detach().cpu()
    pixels = np.asarray(array)
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if not pixels.size or pixels.dtype.kind not in "biuf" or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        return None
    if pixels.dtype.kind in "bf":
        pixels = np.rint(np.nan_to_num(pixels.astype(float)).clip(0, 1) * 255)
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels)
