import io
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from runyard.base.errors import UserError
from runyard.data.pictures.read import BadImage, Stored, load_image, load_square, members, png_bytes
from runyard.data.pictures.sheets import contact_sheet

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([*BLUE, 10, 200, 30])
    return image


def filled(mode, colour):
    return Image.new(mode, (4, 4), colour)


@pytest.mark.parametrize(
    ("image", "name", "options", "shown"),
    [
        (filled("L", 77), "a.png", {}, (77, 77, 77)),
        (filled("1", 1), "a.bmp", {}, WHITE),
        (palette(), "a.png", {}, (10, 200, 30)),
        (palette(), "a.png", {"transparency": 1}, WHITE),
        (palette(), "a.gif", {"transparency": 1}, WHITE),
        (filled("CMYK", (255, 0, 255, 0)), "a.jpg", {"quality": 100}, (0, 255, 0)),
        (filled("CMYK", (0, 0, 0, 128)), "a.tif", {}, (127, 127, 127)),
        (filled("I;16", 0x8080), "a.png", {}, (128, 128, 128)),
        (filled("I;16", 200), "a.png", {}, (1, 1, 1)),
        (filled("I;16", 200), "a.png", {"transparency": 200}, WHITE),
        (filled("I;16B", 0x4040), "a.tif", {}, (64, 64, 64)),
        (filled("F", 0.2), "a.tif", {}, (51, 51, 51)),
        (filled("RGBA", (0, 0, 0, 0)), "a.png", {}, WHITE),
        (filled("RGBA", (255, 0, 0, 128)), "a.webp", {"lossless": True}, (255, 127, 127)),
        (filled("LA", (0, 51)), "a.png", {}, (204, 204, 204)),
        (filled("RGB", RED), "a.png", {"transparency": RED}, WHITE),
        (filled("RGB", RED), "a.png", {"icc_profile": b"broken"}, RED),
        (filled("RGB", RED), "misnamed.jpg", {"format": "PNG"}, RED),
    ],
)
def test_every_kind_loads_as_a_viewer_shows_it(tmp_path, image, name, options, shown):
    image.save(tmp_path / name, **options)
    loaded = load_image(tmp_path / name)
    assert (loaded.mode, loaded.getpixel((1, 1))) == ("RGB", shown)


def test_a_colour_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    filled("RGB", RED).save(tmp_path / "a.png", icc_profile=swapped)
    assert load_image(tmp_path / "a.png").getpixel((0, 0)) == pytest.approx(BLUE, abs=2)


@pytest.mark.parametrize(("orientation", "corner"), [(1, (0, 0)), (3, (-1, -1)), (6, (0, -1)), (8, (-1, 0))])
def test_a_rotated_photo_is_upright(tmp_path, orientation, corner):
    image, exif = Image.new("RGB", (64, 32), BLUE), Image.Exif()
    image.paste(RED, (0, 0, 16, 16))
    exif[0x0112] = orientation
    image.save(tmp_path / "a.jpg", exif=exif)
    pixels = np.array(load_image(tmp_path / "a.jpg", at_least=16))
    assert pixels.shape == ((16, 32, 3) if orientation < 5 else (32, 16, 3))
    assert pixels[corner].tolist() == pytest.approx(RED, abs=12)


def test_the_square_is_cut_from_the_middle(tmp_path):
    image = Image.new("RGB", (90, 20), RED)
    image.paste(BLUE, (25, 0, 65, 20))
    image.save(tmp_path / "a.png")
    assert load_square(tmp_path / "a.png", 5).tolist() == [[list(BLUE)] * 5] * 5


def huge_png():
    content = bytearray(png_bytes(np.zeros((1, 1, 3), np.uint8)))
    content[16:24] = struct.pack(">II", 12_000, 12_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def cut_off(kind):
    Image.effect_noise((64, 64), 50).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()[:900]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not a picture"),
        (cut_off("JPEG"), "is cut off or damaged"),
        (cut_off("PNG"), "is cut off or damaged"),
        (huge_png(), "has more than 100,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_named_in_a_folder_and_in_a_zip(tmp_path, content, problem):
    (tmp_path / "a.jpg").write_bytes(content)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ("in/a.jpg", "__MACOSX/in/._a.jpg", "in/.hidden.jpg"):
            archive.writestr(name, content)
    assert members(tmp_path / "all.zip") == [Stored(tmp_path / "all.zip", "in/a.jpg")]
    for source in (tmp_path / "a.jpg", *members(tmp_path / "all.zip")):
        with pytest.raises(BadImage, match=f"{source} {problem}"):
            load_image(source)


def test_missing_files_and_damaged_zips(tmp_path):
    with pytest.raises(BadImage, match=r"cannot read .*gone.png: No such file"):
        load_image(tmp_path / "gone.png")
    (tmp_path / "a.zip").write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(UserError, match=r"a.zip is cut off or damaged"):
        members(tmp_path / "a.zip")


def test_a_sheet_shows_every_picture_whatever_its_label():
    greys = iter(range(1, 100))
    sizes = {"": 1, "猫 Côte\0" * 99: 11, "x" * 999: 2}
    groups = [
        (label, [np.full((32, 32, 3), (next(greys), 0, 200), np.uint8) for _ in range(size)])
        for label, size in sizes.items()
    ]
    areas = {colour: area for area, colour in contact_sheet(groups).getcolors()}
    assert [areas[grey, 0, 200] for grey in range(1, 15)] == [96 * 96] * 14
