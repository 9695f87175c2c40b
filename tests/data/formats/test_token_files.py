import gzip
import os
import random
import re
import struct
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

from runyard.base.errors import RunyardError, UserError
from runyard.base.tensorflow_wire import masked_crc
from runyard.data.formats import format_of, open_tokens, tfrecords, write_tokens
from runyard.data.formats.ids import PIECE

HELLO = [15496, 995, 50256]
HELLO_RECORD = bytes.fromhex(
    "1700000000000000 e7cef81e 0a150a130a0474657874120b1a090a078879e307d08803 3df9ae3c"
)
NARROW = ["tok16", "bin", "tok16.gz", "bin.gz"]
WIDE = ["tok32", "npz", "tfrecords", "tok32.gz", "tfrecords.gz"]


def saved(path, content):
    path.write_bytes(content)
    return path


def documents_in(path):
    return [ids.tolist() for ids in open_tokens(path).documents()]


def refused(path, pattern):
    with pytest.raises(UserError, match=f"{re.escape(str(path))}.*{pattern}"):
        open_tokens(path)


def record(payload):
    length = struct.pack("<Q", len(payload))
    return length + struct.pack("<I", masked_crc(length)) + payload + struct.pack("<I", masked_crc(payload))


def example(**features):
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    entries = (field(1, field(1, name.encode()) + field(2, value)) for name, value in features.items())
    return record(field(1, b"".join(entries)))


def llmc(magic, version, count, ids):
    return struct.pack("<3i", magic, version, count).ljust(1024, b"\0") + ids.tobytes()


@pytest.mark.parametrize(
    ("name", "content"), [("a.tok16", bytes.fromhex("883ce30350c4")), ("a.tfrecords", HELLO_RECORD)]
)
def test_reference_bytes(tmp_path, name, content):
    assert google_crc32c.value(b"123456789") == 0xE3069283
    write_tokens(tmp_path / "out" / name, [HELLO])
    assert (tmp_path / "out" / name).read_bytes() == content
    assert documents_in(saved(tmp_path / name, content)) == [HELLO]


@pytest.mark.parametrize("suffix", NARROW + WIDE)
def test_round_trip_across_pieces(tmp_path, suffix):
    generator = np.random.default_rng(0)
    bits = 16 if suffix in NARROW else 31
    documents = [generator.integers(2**bits, size=n) >> generator.integers(bits, size=n) for n in (1, 9, 300)]
    documents.append(np.tile(documents[-1], PIECE // 300 + 1))
    path = tmp_path / f"a.{suffix}"
    assert write_tokens(path, documents) == sum(map(len, documents))
    opened = open_tokens(path)
    assert isinstance(opened.tokens, np.memmap)
    np.testing.assert_array_equal(opened.tokens, np.concatenate(documents))
    ends = np.cumsum([len(ids) for ids in documents]).tolist()
    assert opened.ends.tolist() == (ends if format_of(path) in ("npz", "tfrecords") else ends[-1:])


@pytest.mark.parametrize("suffix", WIDE)
def test_large_ids_read_back_and_are_checked(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    write_tokens(path, [[0, 65_535], [65_536, 100_000]])
    opened = open_tokens(path)
    assert opened.tokens.tolist() == [0, 65_535, 65_536, 100_000]
    opened.check_vocabulary(100_001)
    with pytest.raises(UserError, match=rf"a\.{suffix} holds the id 100000 \(token 4\)"):
        opened.check_vocabulary(100_000)


@pytest.mark.parametrize("suffix", NARROW)
def test_sixteen_bits_are_refused_and_the_old_file_stays(tmp_path, suffix):
    path = saved(tmp_path / f"a.{suffix}", b"old")
    with pytest.raises(UserError, match=r"65536 does not fit in 16 bits.*tok32"):
        write_tokens(path, [[65_535], [65_536]])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_ids_that_no_vocabulary_has(tmp_path):
    with pytest.raises(UserError, match="-1 cannot be a token id"):
        write_tokens(tmp_path / "a.tok32", [[-1]])
    ids = np.zeros(PIECE + 2, "<i4")
    ids[-1] = -100
    with pytest.raises(UserError, match=f"id -100 .token {PIECE + 2:,}"):
        open_tokens(saved(tmp_path / "a.tok32", ids.tobytes())).check_vocabulary(10)
    np.savez(tmp_path / "a.npz", [1, 2**31])
    refused(tmp_path / "a.npz", r"2147483648 \(token 2\)")
    refused(saved(tmp_path / "a.tfrecords", example(text=b"\x1a\x0c\x0a\x0a" + b"\xff" * 9 + b"\x01")), "-1 ")


def test_a_file_larger_than_memory_is_mapped(tmp_path, cache_path):
    path = tmp_path / "huge.tok16"
    with path.open("wb") as file:
        file.seek(2**38)
        file.write(struct.pack("<H", 50256))
    tokens = open_tokens(path).tokens
    assert (len(tokens), tokens[-1]) == (2**37 + 1, 50256)
    assert not cache_path.exists()


@pytest.mark.slow
def test_an_archive_is_streamed(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", np.zeros(12 * PIECE, np.int64))
    tracemalloc.start()
    try:
        assert len(open_tokens(tmp_path / "a.npz").tokens) == 12 * PIECE
        assert tracemalloc.get_traced_memory()[1] < 6 * PIECE * 8
    finally:
        tracemalloc.stop()


def test_archives_agree_with_numpy(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, *[np.array([n], ">u2") for n in range(11)], [])
    expected = [*([n] for n in range(11)), []]
    assert documents_in(path) == expected
    assert documents_in(saved(tmp_path / "a.npz.gz", gzip.compress(path.read_bytes()))) == expected
    write_tokens(path, [HELLO, [7]])
    assert {name: ids.tolist() for name, ids in np.load(path).items()} == {"arr_0": HELLO, "arr_1": [7]}


def test_an_archive_from_the_fine_tuning_tools(shared):
    path = shared / "data/gpt2-tokens/training.npz"
    assert documents_in(path) == [np.load(path)["arr_0"].tolist()]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_archives_of_other_things_are_refused_and_never_unpickled(tmp_path):
    for array in (np.array([Trap(tmp_path / "ran")]), np.ones(3), np.ones((2, 2), int)):
        np.savez(tmp_path / "a.npz", array)
        refused(tmp_path / "a.npz", "arr_0.npy holds .* one-dimensional arrays of integers")
    assert not (tmp_path / "ran").exists()


def test_headers_of_llm_c(tmp_path):
    path, ids = tmp_path / "a.bin", np.array(HELLO, "<u2")
    assert documents_in(saved(path, llmc(20240520, 1, 3, ids))) == [HELLO]
    assert documents_in(saved(tmp_path / "a.bin.gz", gzip.compress(path.read_bytes()))) == [HELLO]
    assert documents_in(saved(path, llmc(20240801, 7, 1, np.array([128_000], "<u4")))) == [[128_000]]
    refused(saved(path, llmc(20240520, 1, 4, ids)), "promises 4 tokens")
    refused(saved(path, llmc(20240520, 2, 3, ids)), "version 2")


def test_records_of_other_writers(tmp_path):
    with_hash = example(hash=b"\x0a\x03\x0a\x01x", text=b"\x1a\x04\x0a\x02\x05\x06")
    unpacked = example(text=b"\x1a\x05\x08\x07\x08\xe3\x07")
    content = with_hash + unpacked + example(text=b"\x1a\x00")
    path = saved(tmp_path / "a.tfrecord-00000-of-00002", gzip.compress(content))
    assert documents_in(path) == [[5, 6], [7, 995], []]


def test_a_document_too_long_for_one_record_is_split(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecords, "MOST_IDS_IN_A_RECORD", 2)
    write_tokens(tmp_path / "a.tfrecords", [HELLO])
    assert documents_in(tmp_path / "a.tfrecords") == [HELLO[:2], HELLO[2:]]


def test_every_changed_byte_and_every_cut_of_a_record_is_found(tmp_path):
    path = tmp_path / "a.tfrecords"
    for position in range(len(HELLO_RECORD)):
        changed = bytearray(HELLO_RECORD)
        changed[position] ^= 1
        refused(saved(path, HELLO_RECORD + changed), "record 2: the checksum")
        if position:
            refused(saved(path, HELLO_RECORD + HELLO_RECORD[:position]), "record 2: the file is cut off")


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("a.tok16", b"123", "3 bytes, which is not a whole number of 2-byte ids"),
        ("a.tok32", b"123456", "4-byte ids"),
        ("a.tok16.gz", gzip.compress(b"123", mtime=0), "2-byte ids"),
        ("a.tok16.gz", gzip.compress(b"1234", mtime=0)[:-3], "cut off"),
        ("a.tok16.gz", b"1234", "Not a gzipped file"),
        ("a.bin", b"PK\x03\x04", "zip archive"),
        ("a.bin", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.npz", b"", "not a NumPy archive"),
        ("a.tfrecords", example(ids=b"\x1a\x00"), "no feature named 'text'.*: ids"),
        ("a.tfrecords", example(text=b"\x0a\x00"), "not a list of integers"),
        ("a.tfrecords", example(text=b"\x1a\x03\x0a\x01\x80"), "a number is cut off"),
        ("a.tfrecords", record(b"\x0a\x7f"), "not a tf.train.Example"),
        ("a.txt", b"", "not a token file"),
        ("a.tok16.zst", b"", "unpack"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_and_leave_nothing(tmp_path, cache_path, name, content, pattern):
    refused(saved(tmp_path / name, content), pattern)
    assert not list(cache_path.glob("*/*"))


def test_missing_and_empty_files(tmp_path):
    refused(tmp_path / "a.tok16", "No such file")
    for name in ("a.tok16", "a.tfrecords"):
        assert len(open_tokens(saved(tmp_path / name, b"")).tokens) == 0


def test_ids_that_begin_like_gzip(tmp_path):
    ids = [0x8B1F, 8, *range(7, 99)]
    write_tokens(tmp_path / "a.tok16", [ids])
    assert documents_in(tmp_path / "a.tok16") == [ids]


@pytest.mark.parametrize("suffix", ["npz", "tfrecords.gz", "tok32.gz"])
def test_random_damage_is_refused_or_harmless(tmp_path, suffix):
    path, generator = tmp_path / f"a.{suffix}", random.Random(0)
    write_tokens(path, [HELLO * 5])
    whole = path.read_bytes()
    for position in range(len(whole)):
        changed = bytearray(whole)
        changed[position] ^= generator.randrange(1, 256)
        for content in (changed, whole[:position]):
            try:
                assert documents_in(saved(path, content)) == [HELLO * 5]
            except UserError as error:
                assert str(path) in str(error)


def test_converted_once_and_again_after_a_change_or_damage(tmp_path, cache_path):
    path = saved(tmp_path / "a.tfrecords", HELLO_RECORD)
    copy = Path(open_tokens(path).tokens.filename)
    made = copy.stat().st_mtime_ns
    assert Path(open_tokens(path).tokens.filename).stat().st_mtime_ns == made
    os.truncate(copy, 4)
    assert documents_in(path) == [HELLO]
    write_tokens(path, [HELLO[::-1]])
    assert documents_in(path) == [HELLO[::-1]]


def test_several_converters_at_once(tmp_path, cache_path):
    path = saved(tmp_path / "a.tfrecords", HELLO_RECORD * 300)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(documents_in, [path] * 4)) == [[HELLO] * 300] * 4
    assert len(list(cache_path.glob("converted/*"))) == 1


def test_a_killed_conversion_is_never_used_and_later_cleared(tmp_path, cache_path):
    path = saved(tmp_path / "a.tfrecords", HELLO_RECORD)
    script = (
        "import os, pathlib, sys; from runyard.data.formats import reading;"
        "assert 'torch' not in sys.modules;"
        "reading.sync = lambda _: os._exit(9); reading.open_tokens(pathlib.Path(sys.argv[1]))"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    (draft,) = cache_path.glob("converted/*")
    assert documents_in(path) == [HELLO]
    assert draft.exists()
    for old in (draft, *draft.iterdir()):
        os.utime(old, (0, 0))
    open_tokens(path)
    assert not draft.exists()


def test_a_cache_that_cannot_be_written(tmp_path, cache_path):
    cache_path.write_text("a file")
    with pytest.raises(RunyardError, match=r"a\.tfrecords.*RUNYARD_CACHE"):
        open_tokens(saved(tmp_path / "a.tfrecords", HELLO_RECORD))
