import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.base.errors import UserError
from runyard.base.text import decode, decode_log, split_lines, text_of

TEXT = "naïve café\r\n日本語 🎉\rend\n"


def cut(content, size):
    return [content[at : at + size] for at in range(0, len(content), size)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("size", [1, 3, 4096])
def test_a_mark_overrides_the_setting(encoding, size):
    assert "".join(decode(cut(f"\ufeff{TEXT}".encode(encoding), size), "a", "cp1252")) == TEXT


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *((name, TEXT) for name in ("utf_8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le")),
        ("latin-1", "é\x80\x92"),  # which browsers read as cp1252
        ("cp1252", "it’s €"),
        ("cp437", "é░"),
        ("shift_jis", "日本語〜"),
    ],
)
def test_a_setting_means_what_it_means_to_python(encoding, text):
    assert "".join(decode(cut(text.encode(encoding), 1), "a", encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_utf32_must_be_named_even_with_a_mark(encoding):
    content = f"\ufeff{TEXT}".encode(encoding)
    assert text_of(content, "a", encoding) == text_of(content, "a", "utf-32") == TEXT
    with pytest.raises(UserError, match=r"a:1: .*NUL"):
        text_of(content, "a")


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("one\ncafé\n".encode("cp1252"), "utf-8", "a:2: byte 0xe9 is not UTF-8"),
        ("café\n".encode("utf-16-le"), "utf-8", "a:1: .*UTF-16 without a mark"),
        ("cafe\n".encode("utf-16-be"), "utf-8", "a:1: .*UTF-16 without a mark"),
        ("cafe\n".encode("utf-16-le"), "utf-16", "a:1: .* is not UTF-16"),
        ("a\r\nb\rc".encode("utf-16")[:-1], "utf-8", "a:3: byte 0x63 is not UTF-16LE"),
        (b"a\r\n\r\x81", "cp1252", "a:3: byte 0x81 is not CP1252"),
        (b"a\n\nb\0\n\xff", "utf-8", "a:3: .*NUL"),
    ],
)
@pytest.mark.parametrize("size", [1, 4096])
def test_anything_else_is_refused_with_its_line(content, encoding, message, size):
    with pytest.raises(UserError, match=message):
        list(decode(cut(content, size), "a", encoding))


def test_an_endless_file_streams():
    assert next(split_lines(decode(itertools.repeat(b"line\n"), "a"))) == "line"


def test_a_log_may_hold_any_bytes():
    assert "".join(decode_log([b"caf\xc3", b"\xa9 \xff\0 \xe6"])) == "café \ufffd\0 \ufffd"
    assert list(decode_log([])) == []


@given(st.lists(st.text("a\n\x0c", max_size=4)))
def test_lines_do_not_depend_on_the_pieces(pieces):
    *lines, last = "".join(pieces).split("\n")
    assert list(split_lines(pieces)) == lines + [last] * bool(last)
