"""Regions that were computed elsewhere: `.npz` files, and bottom-up attention's TSV."""

import base64
import zipfile
import zlib
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.units import count
from runyard.data.files import find_files
from runyard.data.formats.files import open_data
from runyard.data.pictures.read import Stored
from runyard.recipes.vilbert.config import QuestionData
from runyard.recipes.vilbert.questions import image_id
from runyard.recipes.vilbert.regions import BOX, RegionCache, Regions, content_digests, digest_of, join

_NAMES = {
    "features": ("features", "x", "feat"),
    "boxes": ("boxes", "bbox"),
    "width": ("image_w", "img_w", "width"),
    "height": ("image_h", "img_h", "height"),
    "ids": ("image_ids", "image_id"),
}
_ROUNDING = 1e-3  # of the picture's side
_OVERHANG = 0.2  # a detector may not clip its boxes; y before x in a photo of 4 by 3 gives a third
# By the number of a row's fields: where the width, height and count are. The boxes and features are last.
_TSV_FIELDS = {6: (1, 2, 3), 10: (2, 1, 7)}  # bottom-up attention's own; LXMERT's


def cached(images: Sequence[Stored], data: QuestionData) -> tuple[RegionCache, list[str], str]:
    """The cache, filled for these pictures; their keys in it; and a digest of the files."""
    listed = find_files("data.features", data.patterns("features"))
    if not (files := [file for file in listed if file.suffix == ".npz" or ".tsv" in file.name]):
        raise UserError(f"data.features: there is no .npz or .tsv file in {data.features}.")
    digests = content_digests([Stored(file) for file in files])
    origin = digest_of([file.name for file in files], digests)
    cache, named = RegionCache((origin, data.max_regions), files), dict[str, Stored]()
    for image in images:
        if (other := named.setdefault(image_id(image.place.name), image)) != image:
            raise UserError(
                f"data.features finds a picture by its name alone, and cannot tell {other} from "
                f"{image}. Rename one."
            )
    if lacking := {key for key in named if key not in cache}:
        notice(f"Reading the regions of {count(len(lacking), 'picture')} from data.features, once.")
        width = next((cache[key].shape[1] for key in named if key in cache), None)
        cache.fill(_taken(files, lacking, width, data.max_regions), len(lacking))
    if lacking:
        others = f", nor for {count(len(lacking) - 1, 'other')}" if len(lacking) > 1 else ""
        raise UserError(f"data.features has no regions for the image {min(lacking)}{others}.")
    return cache, list(named), origin


def read_single(path: Path, most: int) -> Regions:
    found = list(_read_npz(path, None)) if path.suffix == ".npz" else []
    if len(found) != 1:
        raise UserError("this model was trained on data.features, so it takes the .npz file of one picture.")
    return found[0][1][:most]


def _taken(
    files: list[Path], lacking: set[str], width: int | None, most: int
) -> Iterator[tuple[str, Regions]]:
    """Removes from `lacking` what it finds."""
    for file in files:
        for key, regions in (_read_npz if file.suffix == ".npz" else _read_tsv)(file, lacking):
            if regions.shape[1] != (width := width or regions.shape[1]):
                sizes = (
                    f"{regions.shape[1] - BOX} features per region, but the other images have {width - BOX}"
                )
                raise UserError(f"{file}: the image {key} has {sizes}.")
            lacking.remove(key)
            yield key, regions[:most]
            if not lacking:
                return


def _read_npz(path: Path, wanted: Container[str] | None) -> Iterator[tuple[str, Regions]]:
    """One picture, named by the file; or several, stacked along a first axis and named by `image_ids`."""
    try:
        if not zipfile.is_zipfile(path):
            raise UserError(f"{path} is missing or cut off, or is not an .npz file.")
        with np.load(path, allow_pickle=False) as archive:
            names = {
                role: next((name for name in known if name in archive), None)
                for role, known in _NAMES.items()
            }
            if lacks := [role for role in ("features", "boxes") if names[role] is None]:
                raise UserError(
                    f"{path} has no array '{lacks[0]}', only {', '.join(archive.files) or 'nothing'}."
                )
            ids = archive[names["ids"]] if names["ids"] else np.array(path.name)
            keys = [image_id(str(name)) for name in ids.astype(str).ravel()]
            if wanted is not None and not any(key in wanted for key in keys):
                return
            arrays = {role: archive[name] for role, name in names.items() if name and role != "ids"}
        for at, key in enumerate(keys):
            if wanted is None or key in wanted:
                is_stacked = arrays["features"].ndim == 3
                own = {
                    role: array[at] if is_stacked and array.ndim else array for role, array in arrays.items()
                }
                yield key, _checked(f"{path}: the image {key}", **own)
    except (ValueError, TypeError, IndexError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path} is refused: it holds pickled objects, and loading them can run code."
            ) from None
        raise UserError(f"{path} is damaged, or does not hold regions: {error}.") from None


def _read_tsv(path: Path, wanted: Container[str]) -> Iterator[tuple[str, Regions]]:
    with open_data(path) as file:
        for number, line in enumerate(file, start=1):
            key = image_id(line[:200].partition(b"\t")[0].decode("utf-8-sig", "replace").strip('" '))
            if key not in wanted:  # a header, too
                continue
            fields = [field.strip(b'" ') for field in line.strip().split(b"\t")]
            fields += [b""] * 2 * (len(fields) == 4)  # no regions, so the line ended in tabs
            place = f"{path}:{number}: the image {key}"
            if len(fields) not in _TSV_FIELDS:
                raise UserError(f"{place} has {len(fields)} fields, not the 6 of bottom-up attention, or 10.")
            try:
                width, height, regions = (int(float(fields[at])) for at in _TSV_FIELDS[len(fields)])
                boxes, features = (_floats(field, regions) for field in fields[-2:])
            except (ValueError, OverflowError) as error:
                raise UserError(f"{place} is cut off or damaged: {error}.") from None
            yield key, _checked(place, features, boxes, width, height)


def _floats(field: bytes, rows: int) -> NDArray[np.float32]:
    text = field[2:-1] if field.startswith(b"b'") else field  # Python 3 writes bytes so
    values = np.frombuffer(base64.b64decode(text, validate=True), "<f4")
    return values.reshape(rows, -1) if rows else values


def _checked(
    place: str, features: NDArray[Any], boxes: NDArray[Any], width: Any = None, height: Any = None
) -> Regions:
    if not features.size or not boxes.size:
        raise UserError(f"{place} has no regions. Give it at least one, such as the whole picture.")
    # As MCAN and OpenVQA store them.
    if features.ndim == 2 and len(features) != len(boxes) == features.shape[1]:
        features = features.T
    if features.ndim != 2 or boxes.shape != (len(features), BOX):
        shapes = f"features of shape {list(features.shape)} and boxes of {list(boxes.shape)}"
        raise UserError(f"{place} has {shapes}, where [regions, width] and [regions, 4] are needed.")
    if width is not None and height is not None:
        size = np.tile(np.array([width, height], float).ravel(), 2)
        if not (size > 0).all():
            raise UserError(f"{place} has a width or height of 0.")
        boxes = boxes / size if boxes.max() > 1.5 else boxes
    elif boxes.max() > 1.5:
        raise UserError(f"{place} has boxes in pixels, but no image_w and image_h to scale them by.")
    if (backwards := (boxes[:, 2:] + _ROUNDING < boxes[:, :2]).any(axis=1)).any():
        raise UserError(
            f"{place}: box {backwards.argmax() + 1} ends before it begins. Boxes are left, top, right, "
            "bottom. If these are x, y, width, height, convert them with boxes[:, 2:] += boxes[:, :2]."
        )
    if (outside := (np.isfinite(boxes) & (boxes > 1 + _OVERHANG)).any(axis=1)).any():
        raise UserError(
            f"{place}: box {outside.argmax() + 1} ends far outside the picture. Boxes are left, top, right, "
            "bottom. Check that x and y are not swapped, and that the size is that of the boxes' picture."
        )
    if not np.isfinite(regions := join(boxes, features)).all():
        raise UserError(f"{place} has numbers that are NaN, infinite or beyond 65,504.")
    return regions
