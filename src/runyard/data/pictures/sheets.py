"""Contact sheets: many pictures on one, in labelled rows. Loads without torch."""

import textwrap
import unicodedata
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from runyard.data.pictures.read import Pixels

_COLUMNS, _SMALLEST_CELL, _LARGEST_CELL, _MARGIN = 8, 96, 256, 4
_LETTER_WIDTH, _LINE, _MOST_LINES = 6, 15, 3
_BACKGROUND = (225, 225, 225)


def contact_sheet(groups: Sequence[tuple[str, Sequence[Pixels]]]) -> Image.Image:
    """Each group's square pictures under its label. Small groups stand side by side."""
    size = len(groups[0][1][0])
    cell = min(_LARGEST_CELL, size * -(-_SMALLEST_CELL // size))
    pitch, most = cell + _MARGIN, max(len(pictures) for _, pictures in groups)
    columns = min(most, _COLUMNS)
    width = max(columns * pitch, 2 * _SMALLEST_CELL) + 2 * _MARGIN
    labels = [_lines(label, width) for label, _ in groups]
    heading = _MARGIN + _LINE * max(map(len, labels))
    height = heading + -(-most // columns) * pitch
    across = min(len(groups), max(1, _COLUMNS // max(columns, 2)))
    sheet = Image.new("RGB", (across * width, -(-len(groups) // across) * height), _BACKGROUND)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    scaling = Image.Resampling.NEAREST if cell >= size else Image.Resampling.LANCZOS
    for number, (lines, (_, pictures)) in enumerate(zip(labels, groups, strict=True)):
        left, top = number % across * width + _MARGIN, number // across * height
        for row, line in enumerate(lines):
            pen.text((left, top + 2 + row * _LINE), line, "black", font)
        for index, picture in enumerate(pictures):
            corner = (left + index % columns * pitch, top + heading + index // columns * pitch)
            sheet.paste(Image.fromarray(picture).resize((cell, cell), scaling), corner)
    return sheet


def _lines(label: str, width: int) -> list[str]:
    """Without accents, which Pillow's own font lacks."""
    plain = "".join(
        letter for letter in unicodedata.normalize("NFKD", label) if not unicodedata.combining(letter)
    )
    return textwrap.wrap(plain, width // _LETTER_WIDTH, max_lines=_MOST_LINES)
