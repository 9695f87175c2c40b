"""Contact sheets: many pictures on one, in labelled rows. Loads without torch."""

import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from runyard.data.images import Pixels

_COLUMNS, _SMALLEST_CELL, _LARGEST_CELL, _MARGIN, _LINE = 8, 96, 256, 4, 18
_LETTER_WIDTH = 6
_BACKGROUND = (225, 225, 225)


def contact_sheet(groups: Sequence[tuple[str, Sequence[Pixels]]]) -> Image.Image:
    """Each group's square pictures under its label. Small groups stand side by side."""
    size = len(groups[0][1][0])
    cell = min(_LARGEST_CELL, size * -(-_SMALLEST_CELL // size))
    pitch, most = cell + _MARGIN, max(len(pictures) for _, pictures in groups)
    columns = min(most, _COLUMNS)
    width = max(columns * pitch, 2 * _SMALLEST_CELL) + 2 * _MARGIN
    height = _LINE + -(-most // columns) * pitch
    across = min(len(groups), max(1, _COLUMNS // max(columns, 2)))
    sheet = Image.new("RGB", (across * width, -(-len(groups) // across) * height), _BACKGROUND)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    scaling = Image.Resampling.NEAREST if cell >= size else Image.Resampling.LANCZOS
    for number, (label, pictures) in enumerate(groups):
        left, top = number % across * width + _MARGIN, number // across * height
        pen.text((left, top + 2), textwrap.shorten(label, width // _LETTER_WIDTH), "black", font)
        for index, picture in enumerate(pictures):
            corner = (left + index % columns * pitch, top + _LINE + index // columns * pitch)
            sheet.paste(Image.fromarray(picture).resize((cell, cell), scaling), corner)
    return sheet
