"""Questions about the captioned pictures that `runyard data shapes` draws."""

import random
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.files import replacing
from runyard.base.version import VERSION
from runyard.data.cache import cache_folder
from runyard.data.pictures.read import Stored
from runyard.data.pictures.shapes import COLOURS, KINDS, PAIRS, Prompt, shape_files
from runyard.data.seals import is_intact, seal_beside, write_seal
from runyard.recipes.vilbert.questions import Question, answered


def drawn_shapes(count: int) -> Path:
    """A zip in the cache, the same bytes whenever it is made."""
    path = cache_folder("regions") / f"shapes-{count}-{VERSION}.zip"
    if not is_intact(seal_beside(path)):
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            for name, content in shape_files(count, pairs=PAIRS):
                archive.writestr(zipfile.ZipInfo(name), content)
        write_seal(seal_beside(path), [path])
    return path


def ask_about_shapes(files: Sequence[Stored]) -> list[Question]:
    """None unless these are pictures, each with a caption of the same name."""
    by_place = {file.place: file for file in files}
    questions: list[Question] = []
    for index, image in enumerate(file for file in files if file.place.suffix == ".png"):
        if (caption := by_place.get(image.place.with_suffix(".txt"))) is None:
            return []
        with caption.open() as file:
            if (prompt := Prompt.parse(file.read(200).decode(errors="replace").strip())) is None:
                raise UserError(
                    f"{caption} is not a caption from `runyard data shapes`, so it gives no questions."
                )
        for text, answer in _questions(prompt, random.Random(index)):
            questions.append(answered(len(questions), text, image, [answer]))
    return questions


def _questions(prompt: Prompt, chooser: random.Random) -> Iterator[tuple[str, str]]:
    colours, kinds = zip(*prompt.pairs, strict=True)
    yield "How many shapes are there?", str(len(kinds))
    for colour, kind in prompt.pairs:
        if kinds.count(kind) == 1:
            yield f"What colour is the {kind}?", colour
        if colours.count(colour) == 1:
            yield f"What is the {colour} shape?", kind
    for shown, possible, wording in ((colours, COLOURS, "{} shape"), (kinds, KINDS, "{}")):
        absent = [name for name in possible if name not in shown]
        name = chooser.choice(chooser.choice([shown, absent]))
        yield f"Is there a {wording.format(name)}?", "yes" if name in shown else "no"
    if prompt.relation is not None:
        yield f"What colour is the shape {prompt.relation} the other?", colours[0]
