import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runyard.base.errors import UserError
from runyard.data.files import find_files, fingerprint
from runyard.data.text import read_text

TEXT = "naïve café\n日本語 🎉\n\nend"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("block", [1, 4096])
def test_marks_and_line_ends_do_not_change_the_text(tmp_path, encoding, line_end, block):
    (file := tmp_path / "a.txt").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert "".join(read_text(file, block_bytes=block)) == TEXT


@given(
    block=st.integers(1, 80),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    lead=st.sampled_from([b"", b"it"]),
)
def test_a_bad_byte_is_found_on_its_line(tmp_path_factory, block, line_end, lead):
    file = tmp_path_factory.getbasetemp() / "bad.txt"
    file.write_bytes(f"café{line_end}".encode() * 6 + lead + b"\x92s\nmore\n")
    with pytest.raises(UserError, match=r"bad\.txt:7: byte 0x92.*data\.encoding=cp1252"):
        list(read_text(file, block_bytes=block))
    assert "’s\n" in "".join(read_text(file, "cp1252", block))


@pytest.mark.parametrize(
    ("content", "message"), [("é".encode()[:1], ":1: byte 0xc3"), ("ab".encode("utf-16-le"), "NUL byte")]
)
def test_cut_characters_and_binary_files_are_refused(tmp_path, content, message):
    (file := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_text(file))


def test_files_folders_and_globs(tmp_path):
    root = tmp_path / "set [1]"
    for name in ("b.txt", "a.txt", "deep/c.md", ".git/config", "empty.txt"):
        (root / name).parent.mkdir(exist_ok=True, parents=True)
        (root / name).write_text("" if name == "empty.txt" else name)
    (root / "deep" / "loop").symlink_to(root)

    def names(*patterns):
        return [file.name for file in find_files("data.train", [f"{root}/{pattern}" for pattern in patterns])]

    assert names("") == ["a.txt", "b.txt", "c.md"]
    assert names("b.txt", "*.txt") == ["b.txt", "a.txt", "b.txt"]
    (root / "deep" / "loop").unlink()
    assert names("**") == ["a.txt", "b.txt", "c.md"]
    os.mkfifo(root / "pipe")
    for pattern, message in {"*.csv": "matches no file", "empty.txt": "is empty", "pipe": "a pipe"}.items():
        with pytest.raises(UserError, match=f"data.train: .*{message}"):
            names(pattern)


def test_a_fingerprint_follows_content_and_order_but_not_place(tmp_path):
    for name, text in {"a": "one", "b": "two", "moved": "one"}.items():
        (tmp_path / name).write_text(text)
    a, b, moved = (tmp_path / name for name in ("a", "b", "moved"))
    assert fingerprint([a, b]) == fingerprint([moved, b])
    assert len({fingerprint(files) for files in ([a], [b], [a, b], [b, a])}) == 4
