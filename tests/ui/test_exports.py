"""What the page exports is what the command that it shows writes."""

import csv
import io
import shlex
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from runyard.store.home import Home

from support.made_runs import losses, make


def exported(page, *formats):
    """The files of the first Export menu, and its command's words."""
    menu = page.locator(".menu", has_text="Export").first
    menu.locator("summary").click()
    files = []
    for name in formats:
        with page.expect_download() as saved:
            menu.get_by_role("link", name=name, exact=True).click()
        files.append(saved.value.path().read_bytes())
    return files, shlex.split(menu.locator("pre").inner_text())[1:]


@pytest.mark.slow
def test_a_saved_chart_stands_alone_in_the_dark_theme_too(runyard, page):
    page.emulate_media(color_scheme="dark")
    page.goto("/curves?runs=1-4&seeds=1&log=1&from=0.5&to=1.5")
    (pdf, svg, png, data), words = exported(page, "PDF", "SVG", "PNG", "Data as CSV")
    texts = [element.text for element in ElementTree.fromstring(svg).iter()]
    assert {"loss", "step", *page.locator(".legend li").all_inner_texts()} <= set(texts)
    assert b"fill: #ffffff" in svg and png.startswith(b"\x89PNG")
    rows = [(row["run"], row["step"], row["value"]) for row in csv.DictReader(io.StringIO(data.decode()))]
    assert rows == [("1", "1", "14"), ("2", "1", "15"), ("3", "1", "17"), ("4", "1", "18")]
    runyard(*words)
    runyard(*words[:-1], "data.csv")
    assert [(runyard.project / name).read_bytes() for name in ("figure.pdf", "data.csv")] == [pdf, data]


@pytest.mark.slow
def test_a_table_is_saved_as_the_terminal_prints_it(runyard, page):
    page.get_by_label("Filter").fill("s1 lr=3")
    expect(page.locator(".runs tbody tr")).to_have_count(4)
    (markdown,), words = exported(page, "Markdown")
    assert runyard(*words).stdout == markdown.decode() and "5-8" in words

    page.goto("/sweeps/1")
    page.get_by_role("link", name="at the best step").click()
    expect(page.locator(".note").first).to_have_text(
        "Lowest loss first, by values at each run's lowest loss."
    )
    page.get_by_role("link", name="as a table").click()
    page.get_by_label("Columns by").select_option("width")
    expect(page.locator(".results th")).to_have_text(["lr", "1", "4", "Status", "Runs"])
    page.get_by_label("Baseline").select_option("lr=1")
    expect(page.locator(".results tbody tr").last).to_contain_text("-4")
    expect(page.locator(".top-result")).to_have_text(["4" + "1 failed", "7.500 ± 0.707"])
    (table, latex), words = exported(page, "CSV", "LaTeX")
    assert runyard(*words, "--csv").stdout.splitlines() == table.decode().splitlines()
    assert runyard(*words, "--latex").stdout == latex.decode()


def test_the_data_of_a_long_curve_is_not_thinned(runyard, get):
    values = [step / 7 for step in range(3000)]
    make(Home(runyard.home), losses([*values, None]), name="=1+1")
    rows = list(csv.DictReader(io.StringIO(get("/api/curves.csv?runs=11&smooth=0.1&x=time").text)))
    assert [float(row["value"]) for row in rows[:-1]] == values
    assert list(rows[-1].values()) == ["loss", "11 =1+1", "11", "3001", "30010", "NaN"]


@pytest.mark.slow
def test_the_axis_of_a_saved_figure_fits_what_is_in_view(runyard, get):
    make(Home(runyard.home), losses([14, 13, 12, 9000]))
    figure = ElementTree.fromstring(get("/api/curves.svg?runs=11&from=0.5&to=3.1").data)
    ticks = [group for group in figure.iter() if group.get("id", "").startswith("ytick")]
    values = [float("".join(group.itertext())) for group in ticks]
    assert 11 < min(values) < max(values) < 15


def test_no_setting_is_called_best_by_a_metric_of_unknown_direction(runyard, get):
    for outcome in runyard.home.glob("[1-8]/attempt-1/outcome.json"):
        outcome.write_text(outcome.read_text().replace('"loss":', '"wobble": 1, "loss":'))
    unknown, chosen = (
        get("/api/sweeps/1", metric="wobble", **more).json for more in ({}, {"goal": "maximize"})
    )
    assert unknown["goal"] is None and "not ranked" in unknown["caption"]
    assert chosen["caption"] == "highest wobble first, by last values"
