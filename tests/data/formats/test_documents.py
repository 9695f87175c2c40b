import gzip
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from runyard.base.errors import UserError
from runyard.data.formats import read_documents

TEXTS = ["café 東京 🙂", "", "two\nlines\u2028and\x85more"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(path, content, **options):
    path.write_bytes(content)
    return list(read_documents(path, **options))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.ndjson", LINES.rstrip().encode("utf-8-sig")),
        ("A.JSONL", LINES.replace("\n", "\r\n\r\n").encode("utf-16")),
        ("a.json.gz", gzip.compress(LINES.encode())),
    ],
    ids=["plain", "marked", "windows", "gzip"],
)
def test_json_lines(tmp_path, name, content):
    assert read(tmp_path / name, content) == TEXTS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'["a"]', "must be an object.*not a list"),
        (b'{"Text": "a"}', "no field 'text'. Did you mean 'Text'"),
        (b'{"text": null}', "is null, not text"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": "it\x92s"}', "byte 0x92 is not UTF-8.*encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(UserError, match=rf"a\.jsonl:7: .*{message}"):
        read(tmp_path / "a.jsonl", b'{"text": "fine"}\n\n' * 3 + line)


def test_field_and_encoding_can_be_chosen(tmp_path):
    assert read(tmp_path / "a.jsonl", b'{"body": "it\x92s"}', field="body", encoding="cp1252") == ["it’s"]
    with pytest.raises(UserError, match="'klingon' is not an encoding"):
        read(tmp_path / "a.jsonl", b"", encoding="klingon")


def test_gzip_that_is_cut_off(tmp_path):
    with pytest.raises(UserError, match=r"a\.jsonl\.gz is cut off"):
        read(tmp_path / "a.jsonl.gz", gzip.compress(LINES.encode())[:-9])


@pytest.fixture
def parquet(tmp_path):
    table = pyarrow.table({"text": TEXTS, "id": [1, 2, 3], "gaps": ["a", "b", None]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    return tmp_path / "a.parquet"


def test_parquet(tmp_path, parquet):
    assert list(read_documents(parquet)) == TEXTS
    assert read(tmp_path / "a.parquet.gz", gzip.compress(parquet.read_bytes())) == TEXTS
    assert read(tmp_path / "a.parquet.gzip", parquet.read_bytes()) == TEXTS


@pytest.mark.parametrize(
    ("field", "message"),
    [("txt", " has no column 'txt'.*'text'"), ("id", ", row 1: .*a number"), ("gaps", ", row 3: .*null")],
)
def test_parquet_without_text(parquet, field, message):
    with pytest.raises(UserError, match=rf"a\.parquet{message}"):
        list(read_documents(parquet, field))


def test_parquet_that_is_cut_off(parquet):
    with pytest.raises(UserError, match=r"a\.parquet is cut off"):
        read(parquet, parquet.read_bytes()[:-20])


def test_parquet_without_pyarrow(parquet, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"runyard\[parquet\]"):
        list(read_documents(parquet))
