import csv
import gzip
import json
import random

import pytest

from runyard.base.errors import UserError
from runyard.data import tokenizers
from runyard.data.formats import read_documents, read_rows
from runyard.data.token_cache import Corpus, tokenize


def test_a_csv_of_texts_gives_a_document_a_row(tmp_path):
    (path := tmp_path / "a.csv").write_text('id,text\n1,"One, ""two""\nthree"\n2,Four\n')
    corpus = Corpus.find("data.train", [str(path)])
    assert list(corpus.texts()) == ['One, "two"\nthree', "Four"]
    assert bytes(tokenize(corpus, tokenizers.Bytes()).tolist()) == b'One, "two"\nthreeFour'
    assert corpus.recorded_fingerprint() != corpus.fingerprint


@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.csv", "\t"), ("a.tsv", "\t")]
)
def test_what_the_csv_module_writes_is_read_back(tmp_path, name, delimiter):
    chooser = random.Random(0)
    texts = ["x" + "".join(chooser.choices('ab ,;"\t\né', k=12)) for _ in range(200)] + ["long" * 50_000]
    with (tmp_path / name).open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows([["id", "text"], *enumerate(texts)])
    assert list(read_documents(tmp_path / name)) == texts


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.csv", 'sep=;\nMy reviews;;\n;;\n Text ;Label;\n"a, b";1;\n;;\nText;Label;\nc;0;\n', [5, 8]),
        ("a.tsv", "label\ttext\n1\ta, b\n0\tc", [2, 3]),
        ("a.jsonl", '{"text": "a, b", "label": 1}\n\n{"text": "c", "label": 0}', [1, 3]),
        ("a.json.gz", '\n[\n {"text": "a, b",\n "label": 1},\n {"text": "c", "label": 0}\n]\n', [3, 5]),
    ],
)
def test_rows_have_their_columns_and_their_lines(tmp_path, name, content, lines):
    (tmp_path / name).write_bytes(gzip.compress(content.encode()) if ".gz" in name else content.encode())
    rows = list(read_rows(tmp_path / name, ["text", "label"]))
    assert [(row.text("text"), int(row.values["label"])) for row in rows] == [("a, b", 1), ("c", 0)]
    assert [row.place for row in rows] == [f"{tmp_path / name}:{line}" for line in lines]


def test_parquet_and_json_rows_keep_nested_values(tmp_path):
    import pyarrow.parquet

    rows = [{"messages": [{"role": "user", "content": "hi"}], "score": 1}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps(rows))
    for name in ("a.parquet", "a.json"):
        assert [row.values for row in read_rows(tmp_path / name)] == rows


def test_commas_in_a_single_column_and_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    (tmp_path / "a.csv").write_text("text\nWell, yes\n")
    (tmp_path / "a.tsv").write_text('text\tlabel\n"No," he said\t1\n"Never\t0\n')
    assert list(read_documents(tmp_path / "a.csv")) == ["Well, yes"]
    assert list(read_documents(tmp_path / "a.tsv")) == ['"No," he said', '"Never']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,texts\n1,a\n", "a.csv:1: the header has no column 'text'. Did you mean 'texts'"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "a.csv:3: the header has 2 columns, and this row has 3"),
        ("a.csv", 'id,text\n1,"a\nb\n', "a.csv:2: a quoted cell does not end"),
        ("a.csv", "text,text\na,b\n", "two columns 'text'"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "a.json:2: not valid JSON"),
        ("a.xlsx", "PK", "Export its sheet as CSV"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        list(read_documents(tmp_path / name))
