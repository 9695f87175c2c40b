"""A picture as a square grid of cells."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from runyard.data.pictures.read import Stored, load_image
from runyard.recipes.vilbert.regions import Regions, join


def squared(image: Stored, side: int) -> NDArray[np.uint8]:
    """Squeezed and not cropped, since a question may be about anything in the picture."""
    return np.array(load_image(image, at_least=2 * side).resize((side, side), Image.Resampling.BICUBIC))


def grid_boxes(rows: int, columns: int) -> NDArray[np.float64]:
    top, left = np.divmod(np.arange(rows * columns), columns)
    return np.stack([left / columns, top / rows, (left + 1) / columns, (top + 1) / rows], axis=1)


def patches(image: Stored, side: int, size: int) -> Regions:
    across = side // size
    pixels = squared(image, side).reshape(across, size, across, size, 3).swapaxes(1, 2)
    return join(grid_boxes(across, across), pixels.reshape(across * across, -1))
