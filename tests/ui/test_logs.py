"""Pieces of logs and searches of them, against plain readings of the same bytes."""

import io
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runyard.spec.secrets import Secrets
from runyard.ui import log_lines, log_view
from runyard.ui.app import create_app
from runyard.ui.log_lines import LineIndex, matching_lines
from runyard.ui.log_view import log_piece, search_log
from runyard.ui.reader import Reader

from support.results import Lab


def piece(path, index=None, **where):
    with path.open("rb") as file:
        index = index or LineIndex()
        index.advance(file)
        return log_piece(file, index, Secrets(), **where)


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("10%\r20%\r\nnext\r\n", ["20%", "next"]),
        ("a long one\rshort\n", ["shortg one"]),
        ("a long one\r\x1b[Kshort\n", ["short"]),
        ("a long one\x1b[2K\x1b[1Gshort\n", ["short"]),
        ("1/9 [=..]" + "\b" * 9 + "9/9 [===]\n", ["9/9 [===]"]),
        ("\x1b[?25l\x1b[31mred\x1b(B\x1b[0m \x1b]8;;file:///a\x1b\\link\x1b]8;;\x1b\\\0", ["red link"]),
        ("\router 0\n\rinner 1\x1b[A\n\rinner 2\x1b[A\router 1\n\nend\n", ["outer 1", "inner 2", "end"]),
        ("a\nb\n\x1b[2A\x1b[Jc\n", ["c"]),
    ],
)
def test_a_log_shows_what_a_terminal_would(tmp_path, printed, shown):
    (tmp_path / "log").write_bytes(printed.encode())
    assert [text for _, text in piece(tmp_path / "log")["rows"]] == shown


def test_a_log_is_followed_through_half_a_letter_and_a_progress_bar(tmp_path):
    log, index, seen = tmp_path / "log.txt", LineIndex(), []
    for chunk in (b"caf\xc3", b"\xa9\r\n10%\r20%", b"\r30%\r", b"\n"):
        with log.open("ab") as file:
            file.write(chunk)
        seen.append([text for _, text in piece(log, index, first=1)["rows"]])
    assert seen[1:] == [["café", "20%"], ["café", "30%"], ["café", "30%"]]


@pytest.mark.slow
@settings(max_examples=150, derandomize=True)
@given(st.text("aAéÉ\n", max_size=120), st.text("aAé", min_size=1, max_size=3))
def test_pieces_and_searches_agree_with_the_whole_text(tmp_path_factory, text, words):
    path = tmp_path_factory.getbasetemp() / "random.log"
    path.write_bytes(text.encode())
    lines = list(enumerate(text.splitlines(), 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_lines, "_BLOCK", 7)
        patch.setattr(log_lines, "_REACH", 8)
        patch.setattr(log_view, "_ROWS", 3)
        patch.setattr(log_view, "_FEW_ROWS", 1)
        backwards, forwards = [piece(path)], [piece(path, first=1)]
        while backwards[0]["first"] > 1:
            backwards.insert(0, piece(path, before=backwards[0]["first"]))
        while forwards[-1]["next"] <= len(lines):
            forwards.append(piece(path, first=forwards[-1]["next"]))
        found = [number for number, _ in matching_lines(io.BytesIO(text.encode()), words)]
    for pieces in (backwards, forwards):
        assert [row for one in pieces for row in one["rows"]] == lines
    assert found == [number for number, line in lines if words.lower() in line.lower()]


def test_an_endless_line_is_shown_and_searched_in_bounded_memory(tmp_path):
    path = tmp_path / "log"
    with path.open("wb") as file:
        file.writelines(
            [b"first\n", *[b"\r 50% " + b"#" * 90] * 300_000, b"\r\x1b[Kdone\n\x1b[1mNeedle\x1b[0m!"]
        )
    tracemalloc.start()
    with path.open("rb") as file:
        found = search_log(file, "needle!", 1, Secrets())
    rows = piece(path, first=1)["rows"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found["matches"], rows) == ([(3, "Needle!")], [(1, "first"), (2, "done"), (3, "Needle!")])
    assert peak < path.stat().st_size / 3


def test_a_search_goes_on_where_it_stopped(runyard, get):
    (runyard.home / "9/attempt-1/log.txt").write_text("hit\nmiss\n" * 250)
    first = get("/api/runs/9/log/search", file="attempt 1", q="HIT").json
    rest = get("/api/runs/9/log/search", file="attempt 1", q="HIT", first=first["next"]).json
    assert [line for line, _ in first["matches"] + rest["matches"]] == list(range(1, 500, 2))
    assert rest["next"] is None


def test_a_secret_in_a_log_is_neither_shown_nor_found(runyard, get, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", secret := "q8Zr2kV7mX4pL9wT3nB6")
    (runyard.home / "9/attempt-1/slurm.txt").write_text(f"+ curl -u {secret} server\n")
    asked = {"file": "attempt 1, slurm"}
    answers = [
        get("/api/runs/9/log", **asked),
        get("/api/runs/9/log/search", q="curl", **asked),
        get("/api/runs/9/log", download=1, **asked),
    ]
    assert ["curl" in one.text for one in answers] == [True, True, False]
    assert not any(secret in one.text for one in answers)
    assert get("/api/runs/9/log/search", q=secret[:5], **asked).json["matches"] == []


def test_a_secret_in_a_launchers_log_is_not_quoted_by_a_finding(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", secret := "q8Zr2kV7mX4pL9wT3nB6")
    lab = Lab(tmp_path)
    (lab.add({}, [], status="failed").path / "supervisor.txt").write_text(f"the server refused {secret}\n")
    answer = create_app(Reader(lab.home), "token").test_client().get("/api/runs/1/why?token=token")
    assert "the server refused" in answer.text and secret not in answer.text
