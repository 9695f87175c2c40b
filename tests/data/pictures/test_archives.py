import io
import tarfile
import zipfile

import pytest
from PIL import Image

from runyard.base.errors import UserError
from runyard.data.pictures.captions import find_captioned
from runyard.data.pictures.read import load_square, png_bytes


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))


def picture(shade):
    return png_bytes(Image.new("RGB", (4, 4), (shade, 0, 0)))


def write_tar(path, files):
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def pairs(pattern):
    found = find_captioned("data.train", [str(pattern)])
    return [(int(load_square(image, 1)[0, 0, 0]), *captions) for image, captions in found.captions.items()]


@pytest.mark.parametrize("ending", ["tar", "tar.gz", "tgz"])
def test_webdataset_shards_give_their_pictures_and_captions(tmp_path, ending):
    (shards := tmp_path / "shards").mkdir()
    write_tar(shards / f"00.{ending}", {"0.png": picture(1), "0.txt": b"one", "0.json": b'{"caption": "no"}'})
    write_tar(shards / f"01.{ending}", {"./0.png": picture(2), "./0.json": b'{"caption": "two"}'})
    assert pairs(shards) == pairs(shards / f"{{00..01}}.{ending}") == [(1, "one"), (2, "two")]


@pytest.mark.parametrize("size", [600, 1024])
def test_a_tar_that_is_cut_off_is_refused_even_between_members(tmp_path, size):
    write_tar(path := tmp_path / "a.tar", {"0.png": picture(1), "0.txt": b"one"})
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(UserError, match="cut off"):
        pairs(path)


def test_an_archive_among_loose_pictures_adds_those_that_are_not_unpacked(tmp_path):
    (tmp_path / "a.png").write_bytes(picture(1))
    (tmp_path / "a.txt").write_text("one")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name, content in {
            "a.png": picture(1),
            "a.txt": "one",
            "b.png": picture(2),
            "b.txt": "two",
        }.items():
            archive.writestr(name, content)
    assert pairs(tmp_path) == [(1, "one"), (2, "two")]
