"""A run's files: what is shown, what is only downloaded, and what is never served."""

import shutil

import pytest
from playwright.sync_api import expect

from support import Runyard

pytestmark = pytest.mark.slow

KEY = "q8Zr2kV7mX4pL9wT3nB6"
WRITER = """
import os, pathlib, sys
from PIL import Image

out = pathlib.Path("out")
out.mkdir()
Image.new("RGB", (24, 8)).save(out / "a plot é.png")
Image.new("RGB", (12, 8)).save(pathlib.Path(os.environ["RUNYARD_OUTPUT"], "photo.JPG"))
for name, text in {
    "notes.html": sys.argv[1],
    "drawing.svg": '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="window.hit=1"/>',
    "weights.bin": "\\0\\1\\2",
    "long.txt": "word " * 100_000,
    "dump.txt": "given " + os.environ["SERVICE_TOKEN"],
    ".env": "MODE=quiet",
}.items():
    (out / name).write_text(text)
(out / "latest.html").symlink_to("notes.html")
(out / "outside.png").symlink_to(sys.argv[2])
(out / "lent.txt").symlink_to("../writer.py")
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Run 1 wrote files of every kind. The server does not know its secret."""
    folder = tmp_path_factory.mktemp("files")
    driver = Runyard(folder, folder / "cache")
    driver.write("writer.py", WRITER)
    (folder / "outside.png").write_text("private")
    words = ["python", "writer.py", "<img src=x onerror=window.hit=1>", folder / "outside.png"]
    driver("run", "--", *words, env={"SERVICE_TOKEN": KEY})
    return driver


def test_pictures_and_text_are_shown_and_the_rest_is_downloaded(page):
    page.goto("/runs/1")
    expect(page.get_by_alt_text("out/a plot é.png")).to_have_js_property("naturalWidth", 24)
    page.get_by_role("link", name="files", exact=True).click()
    for name, width in [("out/a plot é.png", 24), ("$RUNYARD_OUTPUT/photo.JPG", 12), ("out/drawing.svg", 9)]:
        expect(page.get_by_alt_text(name)).to_have_js_property("naturalWidth", width)
    files, opened = page.get_by_role("region", name="Files"), page.locator(".opened")
    files.get_by_role("link", name="out/latest.html").click()
    expect(opened.locator("pre")).to_have_text("<img src=x onerror=window.hit=1>")
    files.get_by_role("link", name="out/long.txt").click()
    expect(opened).to_contain_text("only its start")
    files.get_by_role("link", name="out/weights.bin").click()
    expect(opened).to_contain_text("neither text nor a picture")
    with page.expect_download() as saved:
        opened.get_by_role("link", name="Download").click()
    assert (saved.value.suggested_filename, saved.value.path().read_bytes()) == ("weights.bin", b"\0\1\2")
    page.get_by_label("Find a file").fill("PLOT")
    expect(files.locator("tbody tr")).to_have_count(1)


def test_markup_that_a_run_wrote_cannot_act_as_the_page(get):
    download = get("/api/runs/1/file", path="out/notes.html", download=1)
    assert download.mimetype == "application/octet-stream"
    assert download.headers["Content-Disposition"].startswith("attachment")
    assert get("/api/runs/1/picture", path="out/notes.html").status_code == 404
    policy = get("/api/runs/1/picture", path="out/drawing.svg").headers["Content-Security-Policy"]
    assert policy.startswith("sandbox") and "allow-scripts" not in policy


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("out/dump.txt", "may hold a secret"),
        ("out/.env", "may hold a secret"),
        ("out/outside.png", "leads out of the run"),
        ("out/lent.txt", "did not write"),
        ("writer.py", "no such file"),
        ("../../run.json", "no such file"),
    ],
)
def test_secrets_and_what_is_not_the_runs_own_are_withheld(get, path, reason):
    for query in ({}, {"download": 1}):
        assert reason in get("/api/runs/1/file", path=path, **query).json["error"]
    assert get("/api/runs/1/picture", path=path).status_code in (404, 422)


def test_a_secret_that_was_written_later_is_hidden_in_text_and_stops_a_download(runyard, get, monkeypatch):
    monkeypatch.setenv("OTHER_TOKEN", KEY[::-1])
    (runyard.home / "1/output/late.txt").write_text(f"sent {KEY[::-1]}")
    asked = {"path": "$RUNYARD_OUTPUT/late.txt"}
    text = get("/api/runs/1/file", **asked).json["text"]
    assert text.startswith("sent ") and KEY[::-1] not in text
    assert "there is a secret" in get("/api/runs/1/file", download=1, **asked).json["error"]


def test_a_folder_that_leads_out_of_the_run_is_not_even_listed(runyard, get, tmp_path):
    output = runyard.home / "1/output"
    output.symlink_to(shutil.move(output, tmp_path / "elsewhere"))
    listed = get("/api/runs/1/files").text
    assert "notes.html" in listed and "photo" not in listed
