"""Reads a picture as a viewer shows it, from a file or a member of an archive. Loads without torch."""

import contextlib
import functools
import io
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from runyard.base.errors import UserError
from runyard.base.files import file_stamp
from runyard.base.units import format_size
from runyard.data.pictures.archives import archive_at
from runyard.data.splits import same_file

Pixels = NDArray[np.uint8]
"""(height, width, 3) in sRGB, or a stack of those."""

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".gif", ".tif", ".tiff")
MAX_PIXELS = 100_000_000
MAX_BYTES = 2**30

_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "GIF", "TIFF")  # not all of Pillow's: for EPS it starts a program
_WHITE = (255, 255, 255)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS takes its place


class BadImage(UserError):
    """Its message names the file."""


@dataclass(frozen=True)
class Stored:
    """A file, or a member of the zip or tar at `path`."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return str(self.place)

    @functools.cached_property
    def place(self) -> PurePosixPath:
        """The path that it would have if the archive were a folder."""
        return PurePosixPath(self.path, (self.member or "").replace("\\", "/").lstrip("/"))

    def open(self) -> IO[bytes]:
        return self.path.open("rb") if self.member is None else archive_at(self.path).open(self.member)

    def identity(self) -> Hashable:
        return same_file(self.path), self.member

    def read(self) -> bytes:
        with _explained(self):
            if (size := self.size()) > MAX_BYTES:
                raise BadImage(f"{self} is larger than {format_size(MAX_BYTES)}, which is the limit.")
            with self.open() as file:
                return file.read(size)

    def size(self) -> int:
        return archive_at(self.path).sizes[self.member] if self.member else file_stamp(self.path)[0]


def members(archive: Path) -> list[Stored]:
    """An archive's files by name, without hidden ones and those that macOS adds."""
    return [
        Stored(archive, name)
        for name in sorted(archive_at(archive).sizes)
        if not name.endswith("/")
        and not any(part == "__MACOSX" or part.startswith(".") for part in PurePosixPath(name).parts)
    ]


def load_image(source: Stored | Path, *, at_least: int | None = None) -> Image.Image:
    """In sRGB, upright, and on white where it is transparent. Of an animation, the first frame.

    With `at_least`, a large JPEG may come out smaller, but with no side under that: it decodes much sooner.
    """
    stored = source if isinstance(source, Stored) else Stored(source)
    with _explained(stored), stored.open() as file:
        if not file.read(1):
            raise BadImage(f"{stored} is empty.")
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least is not None:
                image.draft(None, (at_least, at_least))
            image.load()
            return _as_shown(ImageOps.exif_transpose(image))


def load_square(source: Stored | Path, size: int) -> Pixels:
    """The largest square in the middle of the picture, scaled to `size`."""
    image = load_image(source, at_least=2 * size)
    return np.array(ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC))


def png_bytes(picture: Pixels | Image.Image) -> bytes:
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


@contextlib.contextmanager
def _explained(stored: Stored) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"{stored} has more than {MAX_PIXELS:,} pixels, which is the limit.") from None
    except UnidentifiedImageError:
        raise BadImage(f"{stored} is not a picture in one of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # a damaged file can make a decoder raise anything
        if isinstance(error, OSError) and error.filename:
            raise BadImage(f"cannot read {stored}: {error.strerror}.") from None
        raise BadImage(f"{stored} is cut off or damaged: {str(error).rstrip('.')}.") from None


def _as_shown(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    opacity = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
        opacity = image.getchannel("A")
    colours = _in_srgb(image, profile)
    if opacity is None:
        return colours
    return Image.composite(colours, Image.new("RGB", image.size, _WHITE), opacity)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit greys at 255, which turns most pictures white."""
    levels = np.asarray(image)
    shares = np.nan_to_num(levels / (1.0 if image.mode == "F" else 65535.0)).clip(0, 1)
    if isinstance(clear := image.info.get("transparency"), int):
        shares[levels == clear] = 1
    return Image.fromarray((shares * 255).round().astype(np.uint8))


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    plain = image.convert({"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError, OSError):  # a viewer too ignores a broken profile
            return _transform(profile, plain.mode).apply(plain)
    return plain.convert("RGB")


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)  # for threads
