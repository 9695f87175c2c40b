import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runyard.base.errors import UserError
from runyard.data import token_cache, tokenizers
from runyard.data.token_cache import Corpus

from support import wait_until

TEXT = "Naïve café, 日本語。 It's  here\n\n  and there!\n" * 40
AWKWARD = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "\xa0",
    "\x1c",
    "a",
    "the",
    "'s",
    "'",
    "1",
    "日",
    "。",
    ",",
    "!",
    '"',
    "e\u0301",
]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))

    def make(**files):
        for name, text in files.items():
            (tmp_path / name).write_text(text, encoding="utf-8")
        return Corpus.find("data.train", [str(tmp_path / name) for name in files])

    return make


@pytest.fixture(scope="module")
def gpt2():
    return tokenizers.gpt2()


@settings(max_examples=300)
@given(parts=st.lists(st.sampled_from([*AWKWARD, "<|endoftext|>"]), min_size=1), block=st.integers(1, 9))
def test_streamed_ids_are_those_of_the_whole_text(gpt2, parts, block):
    text = "".join(parts)
    blocks = [text[start : start + block] for start in range(0, len(text), block)]
    with mock.patch.object(tokenizers, "_PIECE_CHARACTERS", 1):  # cut wherever it is thought to be safe
        assert np.concatenate(list(gpt2.encode_stream(blocks))).tolist() == gpt2.encode(text).tolist()


@pytest.mark.slow
def test_gpt2s_ids_over_more_than_one_block(corpus, gpt2, shared):
    text = (shared / "data/wikitext-2/wiki.valid.raw").read_text(encoding="utf-8")
    assert token_cache.tokenize(corpus(a=text), gpt2).tolist() == gpt2.encode(text).tolist()


@pytest.mark.parametrize("kind", ["chars", "bytes", "bpe"])
def test_each_tokenizer_gives_the_text_back_after_a_save(corpus, tmp_path, kind):
    text = corpus(a=TEXT, b="more")
    tokenizer = {
        "chars": lambda: token_cache.fit_characters(text),
        "bytes": tokenizers.Bytes,
        "bpe": lambda: token_cache.fit_byte_pairs(text, 280),
    }[kind]()
    ids = token_cache.tokenize(text, tokenizer)
    tokenizer.save(tmp_path)
    between = "<|endoftext|>" if kind == "bpe" else ""
    assert tokenizers.load(tmp_path / "tokenizer.json").decode(ids.tolist()) == f"{TEXT}{between}more"
    assert tokenizer.size == {"chars": len(set(TEXT + "more")) + 1, "bytes": 256, "bpe": 280}[kind]


def test_ids_past_16_bits_survive(corpus):
    text = "".join(map(chr, range(0x10000, 0x10000 + 70_000)))
    assert token_cache.tokenize(corpus(a=text), tokenizers.Characters(text)).tolist() == list(range(70_000))


def test_unseen_characters_are_counted(corpus, capsys):
    assert token_cache.tokenize(corpus(a="abzz"), tokenizers.Characters("ab")).tolist() == [0, 1, 2, 2]
    assert "has 2 characters that the tokenizer lacks" in capsys.readouterr().err


def test_an_entry_is_reused_by_content_and_remade_if_damaged(corpus, tmp_path):
    tokenizer = mock.Mock(wraps=tokenizers.Bytes(), size=256, unknown=None, separator=None)
    token_cache.tokenize(corpus(a="abc"), tokenizer)
    token_cache.tokenize(corpus(moved="abc"), tokenizer)
    assert tokenizer.encode_stream.call_count == 1
    (ids,) = tmp_path.glob("cache/tokens/*/ids")
    ids.write_bytes(b"a\0")
    assert bytes(token_cache.tokenize(corpus(a="abc"), tokenizer).tolist()) == b"abc"
    assert bytes(token_cache.tokenize(corpus(a="abd"), tokenizer).tolist()) == b"abd"


def test_text_that_changes_while_it_is_read_is_not_cached(corpus, tmp_path):
    text = corpus(a="before")
    (tmp_path / "a").write_text("after")
    with pytest.raises(UserError, match="changed while"):
        token_cache.tokenize(text, tokenizers.Bytes())
    assert not list(tmp_path.glob("cache/tokens/*"))


@pytest.mark.slow
def test_writers_in_any_locale_agree_after_one_was_killed(corpus, tmp_path, monkeypatch):
    text = corpus(a=TEXT * 300)
    script = """if True:
        import hashlib, sys
        from runyard.data import token_cache
        text = token_cache.Corpus.find("data.train", sys.argv[1:2])
        tokenizer = token_cache.fit_byte_pairs(text, 280)
        if sys.argv[2:]:
            tokenizer.encode_stream = lambda texts: sys.stdin.read()
        print(hashlib.sha256(token_cache.tokenize(text, tokenizer)).hexdigest())
    """
    command = [sys.executable, "-c", script, text.files[0]]
    with subprocess.Popen([*command, "hang"], stdin=subprocess.PIPE) as doomed:
        wait_until(lambda: any(tmp_path.glob("cache/tokens/.*/ids")))
        doomed.kill()
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    digests = {writer.communicate()[0] for writer in writers}
    assert len(list(tmp_path.glob("cache/tokens/[!.]*"))) == 1
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for name, value in {**ascii_only, "RUNYARD_CACHE": str(tmp_path / "fresh")}.items():
        monkeypatch.setenv(name, value)
    assert digests == {subprocess.check_output(command)}
