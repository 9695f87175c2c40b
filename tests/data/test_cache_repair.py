"""Each kind of cache is damaged as a crash or a stray program would, with its size and date left alone."""

import functools
import http.server
import os
import threading
import time

import numpy as np
import pytest
from PIL import Image

from runyard.base.cache_entries import SHELVES, entries_on
from runyard.data import digests, hub, seals, tokenizers
from runyard.data.formats import open_tokens
from runyard.data.pictures.read import Stored
from runyard.data.pictures.sets import ImageSet
from runyard.data.remote import fetch
from runyard.data.token_cache import Corpus, tokenize
from runyard.recipes.vilbert.regions import RegionCache
from runyard.recipes.vilbert.shape_questions import drawn_shapes


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def zero_a_block(path):
    before = path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(16))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def tokens(folder, request):
    (folder / "a.txt").write_text("to be or not to be\n" * 50)
    return lambda: tokenize(Corpus.find("data.train", [str(folder / "a.txt")]), tokenizers.Bytes()), "ids"


def converted(folder, request):
    np.savez(folder / "a.npz", np.arange(1, 500))
    return lambda: open_tokens(folder / "a.npz").tokens, "tok16"


def pixels(folder, request):
    Image.new("RGB", (8, 8), "white").save(folder / "a.png")
    return lambda: ImageSet.of("data.train", [Stored(folder / "a.png")], [[]]).pixels(8), "pixels"


def regions(folder, request):
    def read():
        if "a" not in (cached := RegionCache("method")):
            cached.fill([("a", np.ones((9, 9), np.float16))], 1)
        return cached["a"]

    return read, "*.f16"


def shapes(folder, request):
    return lambda: list(drawn_shapes(2).read_bytes()), "*.zip"


def download(folder, request):
    (folder / "a.txt").write_text("words " * 50)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    request.addfinalizer(server.server_close)
    request.addfinalizer(server.shutdown)
    return lambda: list(fetch(f"http://127.0.0.1:{server.server_port}/a.txt")[0].read_bytes()), "a.txt"


def hub_file(folder, request):
    def fake_download(model, name, cache_dir, **options):
        root = cache_dir / "models--a--b"
        for part in ("blobs", "refs", f"snapshots/{'c' * 40}"):
            (root / part).mkdir(parents=True, exist_ok=True)
        (root / "refs/main").write_text("c" * 40)
        (root / "blobs/etag").write_text("words " * 50)
        (link := root / "snapshots" / ("c" * 40) / name).unlink(missing_ok=True)
        link.symlink_to("../../blobs/etag")
        return str(link)

    patch = request.getfixturevalue("monkeypatch")
    patch.setattr("huggingface_hub.hf_hub_download", fake_download)
    for name in ("HF_HOME", "HF_HUB_CACHE"):
        patch.delenv(name, raising=False)
    return lambda: list(hub.model_file("a/b", "config.json").read_bytes()), "etag"


@pytest.mark.parametrize("kind", [tokens, converted, pixels, regions, shapes, download, hub_file])
def test_a_zeroed_block_is_found_and_made_again_and_gc_knows_the_entry(
    tmp_path, cache, request, capsys, kind
):
    read, name = kind(tmp_path, request)
    expected = np.array(read())
    (file,) = cache.rglob(name)
    zero_a_block(file)
    assert np.array_equal(read(), expected)
    assert "is damaged" in capsys.readouterr().err
    ours = [entry for shelf in SHELVES for entry in entries_on(cache / shelf)]
    assert sorted(ours) == sorted(cache.glob("*/*"))


def test_an_unchanged_file_is_read_again_only_after_a_week(tmp_path, monkeypatch):
    (file := tmp_path / "ids").write_bytes(b"1234")
    seals.write_seal(seal := seals.seal_beside(file), [file])
    monkeypatch.setattr(seals, "file_digest", lambda path: "what a failing disk gives")
    assert seals.is_intact(seal)
    later = time.time() + 8 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert not seals.is_intact(seal)


def test_a_zeroed_memo_of_a_digest_is_not_believed(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", -(10**9))
    (file := tmp_path / "a").write_text("a")
    expected = digests.digest_of_files({"a": file})
    zero_a_block(next(cache.glob("digests/*")))
    assert digests.digest_of_files({"a": file}) == expected
