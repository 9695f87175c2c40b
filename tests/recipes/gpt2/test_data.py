"""Training and scoring on each kind of data file."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from recipes.gpt2.test_recipe import saved_by_transformers
from train.training import GPT2, TINY, InProcess, changed, tiny_job, untimed

from runyard.base.errors import UserError
from runyard.data.formats import open_tokens, write_tokens
from runyard.recipes.gpt2.windows import Windows
from runyard.train.batches import Draw
from runyard.train.setup import open_recipe

IDS = np.arange(400) * 7 % 300


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))


def prepared(path, changes):
    settings = {"data.train": str(path), "data.valid_fraction": 0, **changes}
    recipe = open_recipe(GPT2, changed(TINY, settings), None)
    recipe.prepare()
    return recipe


@pytest.mark.parametrize("suffix", ["tok16", "tok32", "bin", "npz", "tfrecords"])
def test_token_files_are_mapped_alone_in_shards_and_gzipped(tmp_path, suffix):
    write_tokens(whole := tmp_path / f"whole.{suffix}", [IDS])
    for number, part in enumerate(np.split(IDS, 4)):
        write_tokens(plain := tmp_path / f"plain.{suffix}", [part])
        (tmp_path / f"part{number}.{suffix}.gz").write_bytes(gzip.compress(plain.read_bytes()))
    for path in (whole, tmp_path / "part*"):
        tokens = prepared(path, {"model.vocab_size": 300}).windows["train"].tokens
        assert tokens.tolist() == IDS.tolist()
        assert isinstance(tokens.base, np.memmap)


def test_token_files_need_no_tokenizer_until_text_does(tmp_path, capsys):
    write_tokens(file := tmp_path / "a.tok32", [np.tile([0, 65_535, 65_536, 100_000], 9)])
    recipe = prepared(file, {"model.vocab_size": 120_000})
    assert recipe.windows["train"].tokens[:4].tolist() == [0, 65_535, 65_536, 100_000]
    assert "data.tokenizer=chars does not apply" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot read or write text"):
        recipe.tokenizer.encode("a")
    write_tokens(file, [IDS])
    assert prepared(file, {}).tokenizer.encode("Hello world").tolist() == [15496, 995]


def test_documents_are_read_by_field_and_separated(tmp_path):
    rows = [{"text": "Hello world", "title": "Hello"}] * 9
    (file := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(rows), table := tmp_path / "a.parquet")
    for path, field, ids in (
        (file, "text", [15496, 995]),
        (file, "title", [15496]),
        (table, "text", [15496, 995]),
    ):
        tokens = prepared(path, {"data.tokenizer": "gpt2", "data.field": field}).windows["train"].tokens
        assert tokens.tolist() == ([*ids, 50256] * 9)[:-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("a.tok16", lambda content: content[:-1], "a.tok16 has 799 bytes"),
        ("a.npz", lambda content: content[:-30], "a.npz"),
        ("a.tfrecords", lambda content: content[:50] + b"\x7f" + content[51:], "checksum"),
        ("a.tok16", lambda content: content + b"\x2c\x01", "a.tok16 holds the id 300"),
    ],
    ids=["odd", "cut", "checksum", "f23"],
)
def test_a_bad_token_file_is_named_and_makes_no_run(runyard, name, spoil, message):
    write_tokens(file := runyard.project / name, [IDS])
    file.write_bytes(spoil(file.read_bytes()))
    refusal = runyard.refuses("run", tiny_job(runyard, {"data.train": name, "model.vocab_size": 300}))
    assert message in refusal
    assert name in refusal


def test_tokens_and_text_do_not_mix_and_a_bad_shard_is_named(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_tokens(folder / "a.tok16", [IDS])
    write_tokens(folder / "b.tok16", [IDS + 1])
    with pytest.raises(UserError, match=r"b\.tok16 holds the id 300"):
        prepared(folder, {"model.vocab_size": 300})
    (folder / "notes.txt").write_text("text")
    with pytest.raises(UserError, match=r"both tokens .* and text \(.*notes.txt"):
        prepared(folder, {})


@pytest.mark.slow
def test_export_dataset_writes_one_record_and_trains_nothing(runyard):
    write_tokens(runyard.project / "train.npz", [IDS[:100], IDS[100:]])
    runyard("run", "--recipe", "gpt2", "--", "--dataset", "train.npz", "--export_dataset", "datasets/train")
    (document,) = open_tokens(runyard.project / "datasets/train/train.tfrecords").documents()
    assert document.tolist() == IDS.tolist()
    assert not list(Path(runyard.home).rglob("*.safetensors"))


@pytest.mark.parametrize("stride", [1, 3, 7, 8])
def test_strided_windows_score_what_hugging_faces_guide_scores(stride):
    for length in range(2, 30):
        windows = Windows(np.arange(length), context=8, stride=stride)
        everything = range(windows.count(training=False))
        batches = [windows.batch(draw) for draw in Draw("valid", everything, everything, 0).parts(2)]
        scored = [int(target) for batch in batches for target in batch.inputs["targets"].flat if target >= 0]
        assert scored == [token for token in range(1, length) if stride < 8 or token % 8]
        assert sum(batch.count for batch in batches) == len(scored)


@pytest.mark.parametrize("stride", [12, 32])
def test_strided_perplexity_equals_that_of_transformers(tmp_path, stride):
    theirs, ids = saved_by_transformers(tmp_path), torch.tensor(IDS[None, :90])
    write_tokens(file := tmp_path / "a.tok16", [IDS[:90]])
    total, count, seen = 0.0, 0, 0
    for start in range(0, 90, stride):
        labels = (window := ids[:, start : start + 32]).clone()
        labels[:, : max(1, seen - start)] = -100
        total += theirs(window, labels=labels).loss.item() * (scored := int((labels >= 0).sum()))
        count += scored
        if (seen := start + 32) >= 90:
            break
    train = {"init_from": str(tmp_path), "steps": 0, "precision": "fp32"}
    config = {"train": train, "data": {"valid": str(file)}, "eval": {"stride": stride}}
    (row,) = untimed(InProcess(tmp_path / "runs", GPT2, config).train().run)
    assert row["valid/tokens"] == count
    assert row["valid/perplexity"] == pytest.approx(math.exp(total / count), rel=1e-5)
