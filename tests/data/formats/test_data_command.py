import gzip
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from runyard.base.errors import UserError
from runyard.cli.data import data
from runyard.data import convert, tokenizers
from runyard.data.formats import open_tokens, write_tokens
from runyard.data.token_cache import Corpus, tokenize

TEXTS = ["the cat sat on the mat\n", "a café in 東京"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in zip("ab", TEXTS, strict=True):
        Path(f"{name}.txt").write_bytes(text.encode())
    Path("c.jsonl.gz").write_bytes(
        gzip.compress("\n".join(json.dumps({"body": t}) for t in [*TEXTS, ""]).encode())
    )


@pytest.fixture
def tokenizer(tmp_path):
    fitted = tokenizers.BytePairs.fit(TEXTS, 270)
    fitted.save(tmp_path)
    return fitted


def command(line):
    result = CliRunner().invoke(data, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def documents_in(name):
    return [ids.tolist() for ids in open_tokens(Path(name)).documents()]


@pytest.mark.parametrize("target", ["out.tok16", "out.npz", "out.tfrecords.gz"])
@pytest.mark.parametrize(
    "sources", ["*.txt --tokenizer tokenizer.json", "c.jsonl.gz --field body --tokenizer ."]
)
def test_every_format_holds_the_tokens_that_training_on_the_text_would_see(tokenizer, sources, target):
    expected = tokenize(Corpus.find("data.train", ["a.txt", "b.txt"]), tokenizer).tolist()
    assert command(f"convert {sources} {target}").startswith(f"{target}: {len(expected)} tokens")
    assert open_tokens(Path(target)).tokens.tolist() == expected
    assert len(documents_in(target)) == (1 if target == "out.tok16" else 2)


def test_without_separators(tokenizer):
    command("convert a.txt b.txt out.npz --tokenizer . --no-separator")
    assert [tokenizer.decode(ids) for ids in documents_in("out.npz")] == TEXTS


def test_a_long_text_is_not_held_whole(monkeypatch):
    monkeypatch.setattr(convert, "_MOST_IDS_HELD", 2**21)
    Path("long.txt").write_text("x" * (2**21 + 5))
    command("convert long.txt out.npz --tokenizer bytes")
    assert open_tokens(Path("out.npz")).ends.tolist() == [2**21, 2**21 + 5]


def test_between_token_files_and_as_one_exported_record():
    write_tokens(Path("in.npz"), [[1, 2], [70_000]])
    command("convert in.npz in.npz out.tfrecords")
    assert documents_in("out.tfrecords") == [[1, 2], [70_000]] * 2
    with pytest.raises(UserError, match="70000 does not fit"):
        command("convert in.npz out.tok16")
    exported = convert.export_dataset([Path("in.npz")], Path("sets/train"), convert.Reading())
    assert list(Path("sets/train").iterdir()) == [exported] == [Path("sets/train/train.tfrecords")]
    assert documents_in(exported) == [[1, 2, 70_000]]


def test_a_target_is_replaced_only_when_forced():
    write_tokens(Path("out.tok16"), [[7]])
    with pytest.raises(UserError, match="--force"):
        command("convert b.txt out.tok16 --tokenizer bytes")
    assert documents_in("out.tok16") == [[7]]
    command("convert b.txt out.tok16 --tokenizer bytes --force")
    assert documents_in("out.tok16") == [list(TEXTS[1].encode())]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert a.txt out.csv", "end its name in one of"),
        ("convert a.txt out.npz.gz", "compressed already"),
        ("convert a.txt gs://bucket/out.npz", "must be a local file"),
        ("convert none.txt out.npz", "none.txt does not exist"),
        ("convert a.txt out.npz --tokenizer chars", "trained by a run"),
        ("convert a.txt out.npz --encoding klingon", "not an encoding"),
        ("convert a.txt c.jsonl.gz out.npz --tokenizer bytes", "c.jsonl.gz:1: there is no field 'text'"),
        ("convert blank.jsonl out.npz --tokenizer bytes", "the sources are empty"),
    ],
)
def test_refusals_write_nothing(line, message):
    Path("blank.jsonl").write_text("\n")
    with pytest.raises(UserError, match=message):
        command(line)
    assert not list(Path().glob("*out*"))


def test_inspect():
    write_tokens(Path("in.tfrecords"), [[5, 2], [70_000]])
    tokens, lines = json.loads(command("inspect in.tfrecords c.jsonl.gz --field body --json"))
    assert tokens == {
        "path": "in.tfrecords",
        "format": "tfrecords",
        "bytes": Path("in.tfrecords").stat().st_size,
        "documents": 2,
        "tokens": 3,
        "smallest_id": 2,
        "largest_id": 70_000,
        "start": [5, 2, 70_000],
    }
    assert (lines["documents"], lines["characters"], lines["start"]) == (3, len("".join(TEXTS)), TEXTS[0])
    assert "largest id   70,000" in command("inspect in.tfrecords --vocab-size 70001")
    with pytest.raises(UserError, match=r"in\.tfrecords holds the id 70000"):
        command("inspect in.tfrecords --vocab-size 50257")
